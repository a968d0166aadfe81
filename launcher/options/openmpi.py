"""Open MPI's parameters: which of them steer pyrun, and which of their sources wins.

The order is Open MPI's: --mca, the environment, the files of --tune, the parameter files. The
ranks' library reads the parameter files itself, so what those hold is not exported.
"""

import os
from collections.abc import Iterator, Mapping

from pyrun.launcher.options.environment_flags import mca_variables
from pyrun.launcher.options.reader import OptionReader
from pyrun.launcher.options.styles import OURS
from pyrun.mappers import variables
from pyrun.protocol.errors import LimitError, UsageError
from pyrun.protocol.record import Record

_OMPI, _PRTE = _PREFIXES = "OMPI_MCA_", "PRTE_MCA_"
_USERS_FILES = {_OMPI: ".openmpi/mca-params.conf", _PRTE: ".prte/mca-params.conf"}

# Each flag of ours, and the keys that give it a value.
_FLAGS = {
    "--kill-on-bad-exit": "orte_abort_on_non_zero_status prte_abort_on_non_zero_status",
    "--tag-output": "orte_tag_output",
    "--timestamp-output": "orte_timestamp_output",
    "--output-dir": "orte_output_filename",
    "--rankfile": "orte_rankfile rmaps_rank_file_path",
    "--rank-by": "rmaps_base_ranking_policy rmaps_default_ranking_policy",
    "--nooversubscribe": "rmaps_base_no_oversubscribe",
    "--display-map": "rmaps_base_display_map",
    "--display-allocation": "orte_display_alloc ras_base_display_alloc",
    "--cpu-list": "hwloc_base_cpu_list hwloc_base_cpu_set hwloc_default_cpu_list",
    "--use-hwthread-cpus": "hwloc_base_use_hwthreads_as_cpus hwloc_default_use_hwthread_cpus",
    "--report-bindings": "hwloc_base_report_bindings orte_report_bindings",
}
# The variables that placement, the daemons' settings and -x read. Each group is one setting.
_GROUPS = (
    variables.HOSTFILE_VARIABLES,
    variables.DEFAULT_SLOTS_VARIABLES,
    variables.MAPPING_VARIABLES,
    variables.BINDING_VARIABLES,
    (variables.OVERSUBSCRIBE_VARIABLE,),
    (
        *("PRTE_MCA_plm_ssh_agent", "OMPI_MCA_plm_ssh_agent"),
        *("PRTE_MCA_plm_rsh_agent", "OMPI_MCA_plm_rsh_agent", "OMPI_MCA_orte_rsh_agent"),
    ),
    (
        *("PRTE_MCA_plm_ssh_args", "OMPI_MCA_plm_ssh_args"),
        *("PRTE_MCA_plm_rsh_args", "OMPI_MCA_plm_rsh_args"),
    ),
    ("PRTE_MCA_plm_ssh_no_tree_spawn", "OMPI_MCA_plm_rsh_no_tree_spawn"),
    ("PRTE_MCA_oob_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"),
    ("PRTE_MCA_plm", "OMPI_MCA_plm"),
    ("OMPI_MCA_mca_base_env_list",),
    ("OMPI_MCA_mca_base_env_list_delimiter",),
)
# Keys that steer Open MPI's launcher but not pyrun, and what to write instead.
_NOT_OBEYED = {
    "rmaps": "--map-by",
    "rmaps_base_bynode": "--map-by node",
    "rmaps_base_byslot": "--map-by slot",
    "rmaps_base_bycore": "--map-by core",
    "rmaps_base_pernode rmaps_ppr_pernode": "-N 1",
    "rmaps_base_n_pernode rmaps_ppr_n_pernode": "-N COUNT",
    "rmaps_base_n_persocket rmaps_ppr_n_persocket": "--map-by ppr:COUNT:package",
    "rmaps_base_pattern rmaps_ppr_pattern": "--map-by ppr:COUNT:OBJECT",
    "rmaps_base_cpus_per_proc rmaps_base_cpus_per_rank": "--cpus-per-rank COUNT",
    "rmaps_base_no_schedule_local": "-H with the other hosts",
    "rmaps_base_inherit rmaps_default_inherit": "the info keys map_by and bind_to in each spawn",
    "hwloc_base_bind_to_core mpi_paffinity_alone opal_paffinity_alone": "--bind-to core",
    "hwloc_base_bind_to_socket": "--bind-to package",
    "hwloc_base_slot_list": "--cpu-list",
    "hwloc_base_mem_alloc_policy hwloc_default_mem_alloc_policy": "--mem-bind local",
    "hwloc_base_topo_file hwloc_use_topo_file": "--topology FILE",
    "orte_default_dash_host prte_default_dash_host": "-H HOSTS",
    "ras": "--allocation SOURCE, or --allocation none",
    "orte_launch_agent prte_launch_agent": "--remote-python COMMAND",
    "orte_fork_agent prte_fork_agent prte_exec_agent": "that command before the program",
    "oob_tcp_if_exclude prte_if_exclude prte_if_include": "--interface with the networks to use",
    "oob_tcp_static_ipv4_ports oob_tcp_dynamic_ipv4_ports": "--port-range LOW-HIGH",
    "prte_static_ipv4_ports prte_dynamic_ipv4_ports": "--port-range LOW-HIGH",
    "routed_radix": "--fanout COUNT",
    "orte_startup_timeout prte_startup_timeout": "--start-timeout TIME",
    "odls_base_sigkill_timeout": "--grace TIME",
    "orte_enable_recovery prte_enable_recovery": "--keep-going",
    "orte_max_restarts prte_max_restarts": "--max-restarts COUNT",
    "orte_xterm prte_xterm": "xterm -e before the program",
    "iof_base_redirect_app_stderr_to_stdout": "2>&1 after the command",
}
_OFF = ("", "0", "false", "no", "none")
_LAUNCHERS = ("ssh", "rsh", "slurm", "fork", "isolated")  # Of `plm`: those that need no word.
# pyrun gives ranks values for these, unless the user has.
_DEFAULTED = ("mpi_yield_when_idle", "_backing_directory")


class _Value(Record):
    text: str
    variable: str  # The name that it has, or would have, in the environment.
    where: str = ""  # The file and line, if it comes from one.

    @property
    def key(self) -> str:
        return self.variable[len(_OMPI) :]

    @property
    def source(self) -> str:
        return f"{self.key} ({self.where})" if self.where else self.variable


_Layer = dict[str, _Value]  # What one source sets, by key.


class Parameters(Record):
    steering: dict[str, str]  # The environment, with the winning value of each setting.
    in_files: list[str] = []  # Variables that would overrule the user's parameter files.
    origins: dict[str, str] = {}  # The file and line of those in `steering` that have one.

    def explained(self, error: UsageError) -> UsageError:
        """A refusal that names a variable also names the file that stood in for it."""
        for name, where in self.origins.items():
            if f"{name}=" in error.message or f"{name} " in error.message:
                return UsageError(f"{error.message} It is set in {where}.", error.remedy)
        return error


def read_parameters(reader: OptionReader, environ: Mapping[str, str]) -> Parameters:
    """Give `reader` the flags that the parameters stand for, and the settings of --tune."""
    typed, exported = _layer(mca_variables(reader.options)), _layer(environ)
    tuned = _tuned(reader, {**exported, **typed})
    filed = [*_filed(reader, environ, mca_variables(reader.options))]
    if not (typed or exported or tuned or filed):
        return Parameters(dict(environ))
    in_files = [
        value.variable
        for layer in filed
        for key, value in layer.items()
        if key.endswith(_DEFAULTED) and key not in exported and value.variable.startswith(_OMPI)
    ]
    # Other launchers do not read these files, so their lines must not change by them.
    files = [*tuned, *filed] if reader.style in (OURS, "openmpi") else tuned
    # What a rank inherits, such as a rank file, was meant for the job around it.
    inherited = {} if "OMPI_COMM_WORLD_RANK" in environ else exported
    _give_flags(reader, [typed, inherited, *files])
    _name_the_rest(reader, [typed, inherited, *files])

    steering, origins = dict(environ), {}
    for group in _GROUPS:
        ours = {name[len(_OMPI) :]: name for name in group if name.startswith(_PREFIXES)}
        foreign = any(environ.get(name) for name in group if not name.startswith(_PREFIXES))
        if value := _first([typed, exported, *(() if foreign else files)], list(ours)):
            name = value.variable if value.variable in group else ours[value.key]
            for each in group:
                steering.pop(each, None)
            steering[name] = value.text
            if value.where:
                origins[name] = value.where
    return Parameters(steering, in_files, origins)


def _layer(environ: Mapping[str, str]) -> _Layer:
    """Open MPI 5 hands its launcher's keys on to PRRTE, so either prefix will do. PRRTE's wins."""
    values = (_Value(environ[name], name) for name in environ if name.startswith(_PREFIXES))
    return {value.key: value for value in sorted(values, key=lambda value: value.variable)}


def _first(layers: list[_Layer], keys: list[str]) -> _Value | None:
    return next((layer[key] for layer in layers for key in keys if key in layer), None)


def _give_flags(reader: OptionReader, layers: list[_Layer]) -> None:
    for flag, keys in _FLAGS.items():
        overruled = flag == "--nooversubscribe" and "oversubscribe" in reader.spelled
        if (value := _first(layers, keys.split())) and not overruled:
            with reader.refusals:
                reader.default(flag, value.source, value.text)


def _name_the_rest(reader: OptionReader, layers: list[_Layer]) -> None:
    rest = _NOT_OBEYED
    if (plm := _first(layers, ["plm"])) and plm.text not in _LAUNCHERS:
        rest = {**rest, "plm": "--launcher ssh or --launcher slurm"}
    for keys, instead in rest.items():
        if (value := _first(layers, keys.split())) and value.text.lower() not in _OFF:
            reader.note(f"{value.source} is for Open MPI's launcher, not pyrun. Write {instead}.")


def _tuned(reader: OptionReader, stronger: _Layer) -> list[_Layer]:
    """The ranks get what these files hold as variables, so their hosts need no copy."""
    options, first, layers = reader.options, reader.sections[0].options, []
    for path in (path for given in options.get("tune", ()) for path in _paths(given)):
        from pyrun.launcher.options.parameter_files import read_parameter_file

        with reader.refusals:
            file = read_parameter_file(path)
            for fault in file.faults:
                reader.refusals.add(fault)
            layers.append(_file_layer(file.settings, _OMPI))
            new = [(key, text) for key, (text, _) in file.settings.items() if key not in stronger]
            options["mca"] = [*new, *options.get("mca", ())]  # The last counts.
            first["x"] = [*file.exports, *first.get("x", ())]
    return layers


def _filed(
    reader: OptionReader, environ: Mapping[str, str], typed: Mapping[str, str]
) -> Iterator[_Layer]:
    """The parameter files, the strongest first. As in Open MPI, a fault in one stops nothing."""
    for prefix, users in _USERS_FILES.items():
        names = (f"{prefix}mca_base_param_files", f"{prefix}mca_param_files")
        named = next((each[n] for each in (typed, environ) for n in names if each.get(n)), None)
        if named:
            paths = [] if named == "none" else _paths(named)
        else:
            home = environ.get("HOME")
            paths = [f"{home}/{users}"] if home and os.path.isfile(f"{home}/{users}") else []
        for path in paths:
            from pyrun.launcher.options.parameter_files import read_parameter_file

            try:
                file = read_parameter_file(path)
            except (UsageError, LimitError) as error:
                reader.note(f"{error.message} {error.remedy}")
                continue
            for fault in file.faults[:1]:
                reader.note(f"{fault.message} {fault.remedy}")
            layer = _file_layer(file.settings, prefix)
            if file.exports and "mca_base_env_list" not in layer:
                listed = ";".join(file.exports)
                layer["mca_base_env_list"] = _Value(listed, f"{_OMPI}mca_base_env_list", path)
            yield layer


def _file_layer(settings: Mapping[str, tuple[str, str]], prefix: str) -> _Layer:
    return {key: _Value(text, prefix + key, where) for key, (text, where) in settings.items()}


def _paths(listed: str) -> list[str]:
    if os.path.exists(listed):
        return [listed]
    return list(filter(None, listed.replace(":", ",").split(",")))
