"""The variables through which platforms, and --mca, speak to a launcher about placement.

Within each group the first that is set counts. An option on the command line wins over them all.
"""

HOSTFILE_VARIABLES = (
    "PRTE_MCA_prte_default_hostfile",
    "OMPI_MCA_orte_default_hostfile",
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
)
DEFAULT_SLOTS_VARIABLES = ("PRTE_MCA_prte_set_default_slots", "OMPI_MCA_orte_set_default_slots")
PER_HOST_VARIABLE = "I_MPI_PERHOST"

MAPPING_VARIABLES = ("PRTE_MCA_rmaps_default_mapping_policy", "OMPI_MCA_rmaps_base_mapping_policy")
BINDING_VARIABLES = ("PRTE_MCA_hwloc_default_binding_policy", "OMPI_MCA_hwloc_base_binding_policy")
OVERSUBSCRIBE_VARIABLE = "OMPI_MCA_rmaps_base_oversubscribe"
POLICY_VARIABLES = (*MAPPING_VARIABLES, *BINDING_VARIABLES, OVERSUBSCRIBE_VARIABLE)
