"""PMI-1's meaning, for one job on one node: requests in, actions out, and no I/O."""

from functools import partial

from pyrun.orted.wireup.pmi import core
from pyrun.orted.wireup.pmi.core import AbortJob, Action, Answer, AskHead, Core
from pyrun.orted.wireup.pmi.wire import PmiCommand, Request, SpawnCommand, answer
from pyrun.protocol import names
from pyrun.protocol.calls import Reply
from pyrun.protocol.errors import ProtocolError
from pyrun.protocol.record import Record

# PMI-2 begins with PMI-1's init.
ACCEPT_PMI_2 = answer("response_to_init", pmi_version=2, pmi_subversion=0)


class Engine:
    def __init__(self, shared: Core) -> None:
        self._core = shared
        self._launch = shared.launch

    def handle(self, rank: int, request: Request) -> Action:
        if isinstance(request, SpawnCommand):
            return _ask(core.spawn(request), "spawn_result")
        match request.name:
            case "barrier_in":
                return self._core.barrier(answer("barrier_out"))
            case "abort":
                # The stack is on the rank's stderr. From 4.3.1, MPICH's message is only "abort".
                message = request.fields.get("message", "").removesuffix(", error stack:")
                return AbortJob(request.number("exitcode"), "" if message == "abort" else message)
            case "publish_name":
                publish = core.publish(request.text("service"), request.text("port"))
                return _ask(publish, "publish_result")
            case "unpublish_name":
                return _ask(names.Unpublish(request.text("service")), "unpublish_result")
            case "lookup_name":
                return _ask(names.Lookup(request.text("service")), "lookup_result")
        return Answer(self._answer(rank, request))

    def _answer(self, rank: int, request: PmiCommand) -> bytes:
        match request.name:
            case "get":
                value = self._core.get(request.text("key"))
                if value is None or "\n" in value:  # Only PMI-2 can put that, or get it.
                    return answer("get_result", -1, msg="key_not_found")
                return answer("get_result", msg="success", value=value)
            case "put":
                refusal = self._core.put(request.text("key"), request.text("value"))
                return answer("put_result", -1 if refusal else 0, msg=refusal or "success")
            case "initack":  # In place of the variables, for a rank that came by PMI_PORT.
                told = f"size={self._launch.map.size}", f"rank={rank}", "debug=0"
                return answer("initack") + "".join(f"cmd=set {each}\n" for each in told).encode()
            case "init":
                return self._init(rank, request)
            case "get_maxes":
                return answer("maxes", kvsname_max=256, keylen_max=64, vallen_max=1024)
            case "get_appnum":
                return answer("appnum", appnum=self._launch.map.app_of(rank))
            case "get_my_kvsname":
                return answer("my_kvsname", kvsname=self._launch.name)
            case "get_universe_size":
                return answer("universe_size", size=self._launch.universe_size)
            case "finalize":
                self._core.initialized.discard(rank)
                return answer("finalize_ack")
        raise ProtocolError(f"{request.name[:60]!r} is not a PMI-1 command.")

    def _init(self, rank: int, request: PmiCommand) -> bytes:
        if request.starts_pmi_2:
            return ACCEPT_PMI_2
        if (version := request.number("pmi_version")) != 1:
            raise ProtocolError(
                f"It asked for PMI-{version}, but pyrun serves PMI-1, PMI-2 and PMIx."
            )
        self._core.initialized.add(rank)
        return answer("response_to_init", pmi_version=1, pmi_subversion=1)


def _ask(request: Record, name: str) -> AskHead:
    return AskHead(request, partial(answer_from_head, name))


def answer_from_head(name: str, reply: Reply) -> bytes:
    if reply.refusal:
        return answer(name, 1, msg=reply.refusal.kind)
    if not isinstance(reply.value, names.Published):
        return answer(name, info="ok", msg="success")
    if (port := core.port_of(reply.value)) is None:
        return answer(name, 1, msg="not_a_port_name")
    return answer(name, port=port.replace(" ", "\\ "), info="ok", msg="success")
