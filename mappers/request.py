"""The client's side of mapping: options, files and variables in, a `Placement` out."""

from collections.abc import Mapping, Sequence

from pyrun.mappers.options import AppPlacementOptions, PlacementOptions
from pyrun.protocol.placement import AppPlacement, Placement

__all__ = ["AppPlacementOptions", "PlacementOptions", "read_placement"]


def read_placement(
    options: PlacementOptions,
    apps: Sequence[AppPlacementOptions],
    environ: Mapping[str, str],
    *,
    in_universe: bool = False,
) -> Placement:
    """With `in_universe`, the job joins a running universe, whose nodes replace the allocation."""
    return Placement([AppPlacement(app.np) for app in apps])
