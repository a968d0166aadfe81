"""PMI-1 and PMI-2: how MPICH, MVAPICH, Intel MPI and their relatives find each other."""
