"""Works out, from -x, -env, --mca and the like, which variables each program is given."""

from collections.abc import Iterable, Mapping

from pyrun.client.settings import comma_list
from pyrun.launcher.options.reader import Options
from pyrun.protocol.errors import UsageError

_MCA_PREFIXES = {"mca": "OMPI_MCA_", "prtemca": "PRTE_MCA_", "pmixmca": "PMIX_MCA_"}


def mca_variables(options: Options) -> dict[str, str]:
    """What --mca, --prtemca and --pmixmca set."""
    return {
        prefix + key: value
        for flag, prefix in _MCA_PREFIXES.items()
        for key, value in options.get(flag, ())
    }


def job_variables(options: Options, first: Options, environ: Mapping[str, str]) -> dict[str, str]:
    """What is set for every program. As in Open MPI 5, that includes the first program's -x."""
    listed = environ.get("OMPI_MCA_mca_base_env_list", "")
    delimiter = environ.get("OMPI_MCA_mca_base_env_list_delimiter") or ";"
    return {
        **mca_variables(options),
        **_exported(filter(None, listed.split(delimiter)), environ),
        **dict(options.get("genv", ())),
        **_exported(first.get("x", ()), environ),
    }


def app_variables(app: Options, environ: Mapping[str, str]) -> dict[str, str]:
    """What is set for one program alone."""
    return {**_exported(app.get("x", ()), environ), **dict(app.get("env", ()))}


def inherited_names(options: Options, app: Options) -> list[str] | None:
    """Which of the caller's variables a program gets; None is all."""
    for given, prefix in ((app, "env"), (options, "genv")):
        choices = [prefix + word for word in ("all", "none", "list") if prefix + word in given]
        if f"{prefix}all" in choices and len(choices) > 1:
            raise UsageError(
                f"-{choices[0]} and -{choices[1]} contradict each other.", "Give only one of them."
            )
        if choices:
            return None if f"{prefix}all" in choices else comma_list(given.get(f"{prefix}list", ()))
    return None


def _exported(items: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    variables = {}
    for item in items:
        name, equals, value = item.partition("=")
        if equals:
            variables[name] = value
        elif name.endswith("*"):
            variables.update({k: v for k, v in environ.items() if k.startswith(name[:-1])})
        elif name in environ:  # Scripts pass on LD_LIBRARY_PATH whether or not it is set.
            variables[name] = environ[name]
    return variables
