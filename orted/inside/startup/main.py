"""`python main.py script.py ARGS`, or `python main.py -m MODULE ARGS`: see ../main_module.py.

A script is compiled at every start, so this one only loads that module, and leaves no name behind.
"""

exec(
    type(__loader__)("main_module", path := __file__[: -len("startup/main.py")] + "main_module.py")  # type: ignore[name-defined]
    .get_code("main_module"),
    {"__name__": "main_module", "__file__": globals().pop("path")},
)
