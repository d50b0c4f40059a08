"""The figures as Markdown."""

from .race import median

PEERS = {"pasha_numba": "pasha + numba", "dask": "dask.array", "libertem": "LiberTEM"}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def seconds(result, contender):
    times = result["contenders"].get(contender, {}).get("warm")
    return f"{median(result, contender):.3g} ({min(times):.3g}–{max(times):.3g})" if times else "–"


def ratio(result, contender, cache="warm"):
    theirs, ours = (median(result, each, cache) for each in (contender, "trainmap"))
    return f"{theirs / ours:.2f}×" if theirs and ours else "–"


def verdict(result):
    if not result["floor"] or not median(result, "pasha"):
        return "–"
    reached = median(result, "pasha") / median(result, "trainmap")
    word = "goal met" if reached >= result["goal"] else "floor met"
    word = word if reached >= result["floor"] else "**missed**"
    return f"{result['floor']}× / {result['goal']}×: {word}"


def figure(result, contender, key, scale=1):
    value = result["contenders"].get(contender, {}).get(key)
    return "–" if value is None else f"{value / scale:.0f}" if scale > 1 else f"{value:.2f}"


def speed(result, cache="warm"):
    time = median(result, "trainmap", cache)
    return f"{result['nbytes'] / time / 1e9:.1f}" if time and result["nbytes"] else "–"


def render(results):
    results = list(results.values())
    others = [*PEERS, "bare_read"]
    titles = [*PEERS.values(), "bare read"]
    if any("baseline" in each["contenders"] for each in results):
        others.append("baseline")
        titles.append("baseline")
    warm = table(
        [
            "job",
            "trainmap, s",
            "GB/s",
            "pasha, s",
            "× pasha",
            "floor / goal",
            *(f"× {t}" for t in titles),
        ],
        [
            [
                each["title"],
                seconds(each, "trainmap"),
                speed(each),
                seconds(each, "pasha"),
                ratio(each, "pasha"),
                verdict(each),
                *(ratio(each, other) for other in others),
            ]
            for each in results
        ],
    )
    cold = table(
        ["job, cold", "GB/s", "× pasha", *(f"× {title}" for title in titles)],
        [
            [
                each["title"],
                speed(each, "cold"),
                *(ratio(each, o, "cold") for o in ["pasha", *others]),
            ]
            for each in results
            if median(each, "trainmap", "cold")
        ],
    )
    shown = ["trainmap", "pasha", "dask", "libertem"]
    costs = table(
        ["job", "first call, s: trainmap", "pasha", "peak MB: trainmap", "pasha", *titles[1:3]],
        [
            [
                each["title"],
                *(figure(each, name, "first") for name in shown[:2]),
                *(figure(each, name, "memory", 1e6) for name in shown),
            ]
            for each in results
        ],
    )
    return "\n\n".join([warm, cold, costs])
