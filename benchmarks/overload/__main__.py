"""Measure results against offered load, for docs/reference/performance-overload.md."""

import argparse
import asyncio
from pathlib import Path

from benchmarks.overload import protection
from benchmarks.overload.goodput import PEERS, Scenario
from benchmarks.overload.host import take_sample
from benchmarks.publish import replace_figures
from benchmarks.report import describe_machine, number

PAGE = Path(__file__).parents[2] / "docs/reference/performance-overload.md"
AT_ONCE = 4  # the tasks sleep, so samples hardly disturb each other
LOADS = (0.5, 0.8, 1.2, 2, 5, 10)
SCENARIOS = {
    **{f"{load} times capacity": Scenario(load) for load in LOADS},
    "exponential run times": Scenario(2, "exponential"),
    "log-normal run times": Scenario(2, "log-normal"),
    "stuck in C, with a 2 s `setup`": Scenario(2, kind="stuck"),
    "on the io-pool": Scenario(2, kind="io"),
    "over HTTP": Scenario(2, kind="http"),
}

Samples = dict[tuple[str, str], dict[str, float]]  # by title and pool


async def take_samples(pools: list[str], seconds: float) -> Samples:
    samples: Samples = {}
    limit = asyncio.Semaphore(AT_ONCE)

    async def take(title: str, pool: str) -> None:
        async with limit:
            samples[title, pool] = await take_sample(pool, SCENARIOS[title], seconds)

    await asyncio.gather(
        *(
            take(title, pool)
            for title, scenario in SCENARIOS.items()
            for pool in pools
            if scenario.kind != "io" or pool not in PEERS
        )
    )
    return samples


def tabulate(samples: Samples, pools: list[str], seconds: float) -> str:
    lines = [
        f"| results, as a share of capacity | {' | '.join(pools)} |",
        "|---" * (len(pools) + 1) + "|",
    ]
    for title in SCENARIOS:
        shares = [
            f"{s['share']:.0%}" if (s := samples.get((title, pool))) else "" for pool in pools
        ]
        lines.append(f"| {title} | {' | '.join(shares)} |")
    recovery_s = max(each["recovery_s"] for (_, pool), each in samples.items() if pool == "yatta")
    protections = {
        "from the end of any of those overloads to normal latency, s": recovery_s,
        "a high-priority call behind a flood of 20 ms tasks, ms": asyncio.run(
            protection.urgent_wait_ms()
        ),
        "an endless allocation, MB past `hard_memory_limit_mb`": asyncio.run(
            protection.overshoot_mb()
        ),
        "the host's growth under a flood of 5 MB calls, times `max_queue_mb`": asyncio.run(
            protection.queue_memory_ratio()
        ),
    }
    lines += ["", "| Yatta, at worst | |", "|---|---|"]
    lines += [f"| {title} | {number(value)} |" for title, value in protections.items()]
    lines += ["", f"{describe_machine()}; {seconds:g} s for each sample.", ""]
    return "\n".join(lines)


def plot(samples: Samples, pools: list[str]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for pool, marker in zip(pools, "os^x", strict=False):
        shares = [100 * samples[f"{load} times capacity", pool]["share"] for load in LOADS]
        axes.plot(LOADS, shares, marker=marker, label=pool)
    axes.set(xscale="log", xlabel="offered load, times capacity", ylabel="results, % of capacity")
    axes.set_xticks(LOADS, list(map(str, LOADS)))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of each sample (default: 30)")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--publish", action="store_true", help="rewrite the page and its plot")
    options = parser.parse_args()
    pools = ["yatta", *(() if options.no_peers else PEERS)]
    samples = asyncio.run(take_samples(pools, options.seconds))
    print(text := tabulate(samples, pools, options.seconds))
    if options.publish:
        replace_figures(PAGE, text)
        plot(samples, pools)


if __name__ == "__main__":
    main()
