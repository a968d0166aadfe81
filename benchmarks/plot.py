"""The plot that heads docs/performance.md: pyrun's time over the fastest peer's in each row."""

# For each bar: the benchmark, the start of its row's title, and the label.
BARS = [
    ("launch", "-np 2 true", "2 ranks of true"),
    ("launch", "-np 1000 true", "1,000 ranks of true"),
    ("mpi", "MPI hello, 16 ranks of MPICH", "MPICH hello, 16 ranks"),
    ("mpi", "MPI hello, 16 ranks of Open MPI", "Open MPI hello, 16 ranks"),
    ("ssh", "true on", "16 ssh hosts"),
    ("standby", "-np 2 true (", "2 ranks of true, on standby"),
    ("standby", "true on", "16 ssh hosts, on standby"),
    ("preload", "32 ranks", "32 ranks import NumPy, SciPy and pandas, preloaded"),
    ("preload", "8 ranks import torch", "8 ranks import torch and all-reduce, preloaded"),
    ("reaction", "From the death", "Restart of a DDP job after a crash"),
    ("output", "The same with", "400 MB of output with rank prefixes"),
    ("sweeps", "6,000", "A sweep of 6,000 empty cases"),
]
AHEAD, BEHIND = "#2a7f62", "#b5533c"


def _bar(rows, benchmark, start, label):
    """The ratio, the label and the peer; or None if that row has no figures."""
    for name, title, values in rows:
        if name == benchmark and title.startswith(start):
            ours, *_ = values.values()
            peers = {who: time for who, time in values.items() if time and "pyrun" not in who}
            if ours and peers:
                fastest = min(peers, key=peers.get)
                return ours / peers[fastest], label, fastest
    return None


def draw(rows, path):
    """Only a run that measured every bar draws it. Returns whether this one did."""
    bars = [_bar(rows, *bar) for bar in BARS]
    if None in bars:
        return False
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pyrun", "font.size": 9})
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for place, (ratio, label, peer) in enumerate(sorted(bars, reverse=True)):
        ahead = ratio < 1
        axes.barh(label, ratio - 1, left=1, color=AHEAD if ahead else BEHIND)
        text = f"  {ratio:.2g} times {peer}  "
        axes.text(1, place, text, ha="left" if ahead else "right", va="center")
    axes.set(xscale="log", xlim=(0.04, 25))
    axes.set_xticks([0.1, 0.3, 1, 3, 10], ["0.1", "0.3", "1", "3", "10"])
    axes.set_xlabel("pyrun's time over the peer's (left is faster)")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    return True
