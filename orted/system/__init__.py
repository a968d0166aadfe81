"""This host's processes, programs and kernel files, as the daemons need them."""
