"""The options that say how a universe starts and links its daemons."""

from pyrun.launcher.options.flags import DAEMONS, Flag

# fmt: off
DAEMON_FLAGS = [
    Flag("--launcher -bootstrap", "NAME", topic=DAEMONS, setting=True,
         help="How to start the daemons: ssh, slurm, gridengine, local (simulated nodes on this "
              "machine) or a plug-in. By default, the job's scheduler and otherwise ssh."),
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
