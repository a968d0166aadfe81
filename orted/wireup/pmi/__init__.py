"""PMI-1: how MPICH, Intel MPI and their relatives find each other."""
