"""To run one seed again: YATTA_SEED=1234 pytest tests/simulation"""

import os

import pytest

from simulation.world import World

SOAK = os.environ.get("YATTA_SOAK") == "1"
SEEDS = range(100_000 if SOAK else 600)
if "YATTA_SEED" in os.environ:
    SEEDS = [int(os.environ["YATTA_SEED"])]
SHARES = 2


@pytest.mark.timeout(3600 if SOAK else 120)
@pytest.mark.parametrize("share", range(SHARES))
def test_soak_every_check_holds_in_every_world(share):
    for seed in SEEDS[share::SHARES]:
        try:
            World(seed).run()
        except Exception as error:
            error.add_note(f"YATTA_SEED={seed}")
            raise


def test_a_seed_decides_everything():
    worlds = World(7), World(7)
    for world in worlds:
        world.run()
    assert len({(world.now, world.random.random()) for world in worlds}) == 1
