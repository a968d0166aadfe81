"""The options that say how a universe starts and links its daemons, and what they add up to."""

from collections.abc import Mapping

from pyrun.launcher.flags import DAEMONS, Flag
from pyrun.launcher.options import MAX_NUMBER, Options, comma_list, split_words
from pyrun.protocol.errors import UsageError
from pyrun.protocol.settings import UniverseSettings

MAX_PORT = 65535

# fmt: off
DAEMON_FLAGS = [
    Flag("--launcher -bootstrap", "NAME", topic=DAEMONS, setting=True,
         help="How to start the daemons: ssh, slurm, local (pretend nodes on this machine) or a "
              "plug-in. By default, whichever fits."),
    Flag("--ssh-command -launcher-exec -bootstrap-exec", "COMMAND", topic=DAEMONS, setting=True,
         help="What to run for ssh. It may hold {host}, and {command} or {argv}: "
              "'kubectl exec -i {host} -- {argv}'."),
    Flag("--ssh-args -bootstrap-exec-args", "ARGS", topic=DAEMONS, setting=True,
         help="More arguments for ssh, such as '-p 2222 -i key'."),
    Flag("--remote-python", "COMMAND", topic=DAEMONS, setting=True,
         help="The Python, with pyrun installed, that the hosts have (default: this one)."),
    Flag("--interface -iface", "NAMES", topic=DAEMONS, repeats=True, setting=True,
         help="The interfaces or networks that daemons listen on, such as ib0 or 10.1.0.0/16."),
    Flag("--port-range", "LOW-HIGH", topic=DAEMONS, setting=True,
         help="The ports that daemons may listen on."),
    Flag("--fanout", "N", topic=DAEMONS, kind="count", setting=True,
         help="How many daemons each daemon starts and serves (default: 32, or 256 in a "
              "resident universe)."),
    Flag("--start-timeout", "TIME", topic=DAEMONS, kind="seconds", setting=True,
         help="How long daemons may take to start (default: 60)."),
    Flag("--heartbeat-timeout", "TIME", topic=DAEMONS, kind="seconds", setting=True,
         help="How long a node may be silent before it counts as lost (default: 20)."),
]
# fmt: on

# What platforms and --mca set for other launchers. The first that is set wins.
_AGENT_VARIABLES = (
    "PRTE_MCA_plm_ssh_agent",
    "OMPI_MCA_plm_ssh_agent",
    "PRTE_MCA_plm_rsh_agent",
    "OMPI_MCA_plm_rsh_agent",
    "OMPI_MCA_orte_rsh_agent",
)
_ARGS_VARIABLES = (
    "PRTE_MCA_plm_ssh_args",
    "OMPI_MCA_plm_ssh_args",
    "PRTE_MCA_plm_rsh_args",
    "OMPI_MCA_plm_rsh_args",
    "HYDRA_LAUNCH_EXTRA_ARGS",
)
_INTERFACE_VARIABLES = ("PRTE_MCA_oob_tcp_if_include", "OMPI_MCA_oob_tcp_if_include")
_NO_TREE_VARIABLES = ("PRTE_MCA_plm_ssh_no_tree_spawn", "OMPI_MCA_plm_rsh_no_tree_spawn")
_LAUNCHER_VARIABLES = ("PRTE_MCA_plm", "OMPI_MCA_plm")
_OUR_LAUNCHERS = {"ssh": "ssh", "rsh": "ssh", "slurm": "slurm", "fork": "local"}


def read_settings(options: Options, environ: Mapping[str, str]) -> UniverseSettings:
    """The settings that DAEMON_FLAGS give; other launchers' variables fill in for absent ones."""

    def words(key: str, variables: tuple[str, ...] = ()) -> list[str]:
        if key in options:
            return split_words(options[key], "--" + key.replace("_", "-"))
        name = _first_set(variables, environ)
        if not name:
            return []
        # Open MPI's agent may be a list to choose from: "ssh : rsh".
        return split_words(environ[name].partition(" : ")[0], name)

    def text(variables: tuple[str, ...]) -> str:
        return environ.get(_first_set(variables, environ), "")

    launcher = options.get("launcher")
    no_tree = text(_NO_TREE_VARIABLES).lower() in ("1", "true", "yes")
    return UniverseSettings(
        launcher=_OUR_LAUNCHERS.get(launcher or text(_LAUNCHER_VARIABLES), launcher or None),
        ssh_command=words("ssh_command", _AGENT_VARIABLES) or UniverseSettings.ssh_command,
        ssh_args=words("ssh_args", _ARGS_VARIABLES),
        remote_python=words("remote_python") or None,
        interfaces=comma_list(options.get("interface") or [text(_INTERFACE_VARIABLES)]),
        port_range=_port_range(options["port_range"]) if "port_range" in options else None,
        fanout=options.get("fanout", MAX_NUMBER if no_tree else None),
        start_timeout=_time(options, "start_timeout"),
        heartbeat_timeout=_time(options, "heartbeat_timeout"),
    )


def _first_set(variables: tuple[str, ...], environ: Mapping[str, str]) -> str:
    return next((name for name in variables if environ.get(name)), "")


def _time(options: Options, key: str) -> float:
    seconds: float = options.get(key, getattr(UniverseSettings, key))
    if not seconds:
        raise UsageError(f"--{key.replace('_', '-')} cannot be 0.", "Give a time in seconds.")
    return seconds


def _port_range(text: str) -> tuple[int, int]:
    try:
        low, high = map(int, text.replace(":", "-").split("-"))
    except ValueError:
        low = high = 0
    if not 0 < low <= high <= MAX_PORT:
        raise UsageError(
            f"--port-range cannot be {text!r}.",
            f"Give the lowest and the highest port, from 1 to {MAX_PORT}, such as 50000-50100.",
        )
    return low, high
