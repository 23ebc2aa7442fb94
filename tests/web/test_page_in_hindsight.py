"""What the status page says of the past, and how it holds still while things change around its reader."""

import dataclasses
import json
import re
import shutil
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.accuracy.simulated_job import Fault
from heartbeat.core.model.doing import Doing
from heartbeat.core.model.stance import MOVING
from heartbeat.core.model.states import State
from heartbeat.core.model.target import JOINED
from heartbeat.monitor.history.archive import Archive
from tests.harness import until
from tests.monitor.scripted_day import day, life
from tests.web.conftest import give_token

pytestmark = pytest.mark.slow

FORMATS = Path(__file__).parents[1] / "formats"
PHONE = {"width": 360, "height": 740}


@pytest.fixture
def site(open_site, tmp_path):
    return open_site(incidents=tmp_path / "incidents", history=tmp_path)


def replay(site, folder, length, *lives, ago=0.0, **options):
    """Gives the site the incidents and stretches that a monitor would have stored of that script."""
    monitor, _ = day(length, *lives, **options)
    start = time.time() - length - ago
    for incident in monitor.incidents.values():
        times = {name: getattr(incident, name) for name in ("time", "began", "ended", "last_seen")}
        shifted = {name: at and at + start for name, at in times.items()}
        Archive(folder / "incidents").save(dataclasses.replace(incident, **shifted))
    stretches = *monitor.ledger.unstored(), *monitor.facts.stretches
    site.history.add_stretches(
        [replace(one, began=one.began + start, ended=(one.ended or length) + start) for one in stretches]
    )


def replay_faults(site, folder, length, *faults, **options):
    replay(
        site, folder, length, life(0.0, length, faults, 5, step=0.2), tick=0.25, stall_timeout=5, **options
    )


def test_a_row_gives_the_time_that_work_stood_still_and_no_other(site, page, expect, tmp_path):
    blocks = Fault("hang", 1, at=20, lasts=10), Fault("hang", 1, at=75, lasts=10)
    replay_faults(site, tmp_path, 400, *blocks, Fault("hang", 2, at=200, lasts=136.7))
    page.goto(site.url)
    expect(page.locator("#history li")).to_have_text(
        [
            re.compile(r"stalled2 min 17 strain: rank-2 on node2 stuck in data(?! for)"),
            re.compile(r"stalled2[01] s in 2 spellstrain: rank-1 on node1 stuck in data(?! for)"),
        ]
    )


def test_two_stragglers_are_two_rows(site, page, expect, tmp_path):
    replay_faults(site, tmp_path, 330, Fault("slow", 0, at=20, lasts=50), Fault("slow", 3, at=220, lasts=50))
    page.goto(site.url)
    expect(page.locator("#history li")).to_contain_text(["rank-3 on node2 is a", "rank-0 on node1 is a"])


def test_an_end_that_was_not_seen_is_no_fact(site, page, expect, tmp_path):
    replay_faults(site, tmp_path, 150, Fault("hang", 1, at=20, lasts=60), down=[(50, 130)])
    page.goto(site.url)
    page.locator("#history a").click()
    expect(page.locator("#story")).to_contain_text(
        re.compile(r"Endnot seen; it still went on at .*Lengthat least (29|30) s")
    )


@pytest.mark.parametrize(("sample", "words"), [("state-v1", "unknown"), ("state-0.2.0/monitor", "at least")])
def test_the_folder_of_an_earlier_release_says_what_it_cannot_tell(
    open_site, page, expect, tmp_path, sample, words
):
    folder = shutil.copytree(FORMATS / sample, tmp_path / "state")
    site = open_site(incidents=folder / "incidents", history=folder)
    page.goto(site.url)
    expect(page.locator("#history")).to_contain_text(words)
    expect(page.locator("#loss-notes")).to_contain_text(
        "The history before that has no account of lost time."
    )


def test_an_incident_that_an_earlier_release_closed_has_only_a_longest_length(site, page, expect, tmp_path):
    folder = shutil.copytree(
        FORMATS / "state-0.2.0/monitor/incidents", tmp_path / "incidents", dirs_exist_ok=True
    )
    for file in folder.glob("*/incident.json"):
        fields = json.loads(file.read_text())
        file.write_text(json.dumps(fields | {"ended": fields["began"] + 65}))
    page.goto(site.url)
    expect(page.locator("#history li")).to_contain_text(["at most 65 s"] * 3)


def test_a_fleet_event_names_sidecars_that_joined_by_their_hosts(site, page, expect):
    site.joined = True
    site.report(**{f"node{h}": [site.worker("w", group=f"job-{h}")] for h in range(4)})
    site.lose("node1", "node2", "node3")
    page.goto(site.url)
    for place in ".incident .sentence", "#history li":
        expect(page.locator(place).first).to_contain_text("3 of 4 agents were lost at once: node[1-3]")
    assert JOINED not in page.locator("main").inner_text()


def test_the_cost_of_the_faults_is_read_off_the_page(site, page, expect, tmp_path):
    first = life(
        0.0,
        500,
        [Fault("hang", 0, at=100, lasts=137), Fault("kill", 3, at=400)],
        5,
        saves_every=200,
        step=1.0,
    )
    replay(site, tmp_path, 800, first, life(430, 800, [], 20, 200, step=1.0), down=[(700, 760)], ago=7200)
    site.report(node7=[site.worker("resizer", group="pool")])
    page.set_viewport_size(PHONE)
    page.goto(site.url)
    groups = page.locator("#losses > li")
    expect(groups.locator(".about")).to_have_text(
        [
            re.compile(r"train6[67]\.\d% productive4 min \d+ s lost while it was seen"),
            re.compile("pool100% productivenothing lost"),
        ]
    )
    totals = [
        "Productive 8 min",
        r"Hang 2 min 1[78] s",
        r"Crash and restart (49|50|51) s",
        r"Steps done again 5[678] s",
        r"Not seen 6[012] s",
    ]
    expect(groups.first.locator(".totals li")).to_have_text(list(map(re.compile, totals)))
    expect(groups.first.locator(".timeline .hang").first).to_be_visible()
    expect(page.locator("#dear-hosts a")).to_have_text(["node1", "node2"])
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    page.locator("#dear-hosts").get_by_role("link", name="node2").click()
    expect(groups.locator(".about b")).to_have_text(["train"])
    page.get_by_label("Search").fill("")
    page.get_by_role("link", name="Hour").click()
    page.reload()
    expect(groups.locator(".about b")).to_have_text(["pool"])


def test_a_card_gives_the_start_of_the_trouble(site, page, expect):
    site.report(node2=[replace(rank, state_age=0.0, age=3660.0) for rank in site.hung_job()])
    page.goto(site.url)
    expect(page.locator(".incident .about")).to_contain_text(re.compile(r"began at .*, 1 h( \d min)? ago"))


def test_the_search_narrows_the_history_and_a_new_incident_leaves_the_focus_alone(site, page, expect):
    def crashed(*groups):
        return [site.worker("w", "crashed", group) for group in groups]

    site.report(node1=crashed("job-1"), node2=crashed("job-10"))
    page.goto(site.url)
    rows = page.locator("#history li b")
    for words, found in ("job-1", ["job-1:"]), ("host:node2", ["job-10:"]), ("other", []):
        page.get_by_label("Search").fill(words)
        expect(rows).to_have_text(found)
    page.get_by_label("Search").fill("")
    expect(rows).to_have_count(2)

    groups = ["job-1"]
    for place in "#history a", ".incident .culprits a", "#map .tile":
        address = page.locator(place).last.get_attribute("href")
        page.locator(place).last.focus()
        groups.append(f"first-{len(groups)}")
        site.report(node1=crashed(*groups))
        expect(page.locator(place)).to_have_count(len(groups) + 1)
        expect(page.locator(":focus")).to_have_attribute("href", address)


def test_a_hang_among_1024_ranks_is_saved_with_all_who_wait(site, page, expect):
    waiter, _, stuck, _ = (replace(rank, world_size=1024) for rank in site.hung_job())
    waiters = [replace(waiter, name=f"rank-{n}", incarnation=str(n), rank=n) for n in range(1024)]
    # The culprit is named while most of its peers have yet to report that they have stopped.
    running = [replace(rank, state=State.HEALTHY, stance=MOVING, progress_age=0.1) for rank in waiters]
    site.report(node1=running[3:], node2=running[:3])
    frozen = replace(
        stuck, incarnation="2", state=State.FROZEN, stance=replace(stuck.stance, doing=Doing.STILL)
    )
    site.report(node2=[*waiters[:2], frozen])
    until(lambda: site.json("/ui/history"))
    site.report(node1=waiters[3:])
    page.goto(site.url)
    page.locator("#history a").click()
    expect(page.locator("#story .waits .tile b")).to_have_text(["rank-2", "1,023 ranks"])
    saved = site.loop.run(site.monitor.incidents.get(page.url.rpartition("=")[2]))
    assert {worker.state for worker in saved.workers} == {State.FROZEN, State.WAITING}

    page.get_by_role("button", name="Show saved stacks").click()
    give_token(page, site.token)
    expect(page.locator("#saved-stacks")).to_contain_text("A sample: the stacks of 5 of 1,024 workers.")
    expect(page.locator(".incident .waits .tile b")).to_have_text(["rank-2", "1,023 ranks"])
    page.get_by_role("button", name="Compare stacks").click()
    expect(page.locator(".incident .stacks")).to_contain_text("A sample: the stacks of 4 of 1,024 workers.")


ARROWS_POINT_AT_BOXES = """arrows => arrows.every(arrow => {
    const sign = arrow.querySelector('b'), from = sign.getBoundingClientRect();
    const to = arrow.parentNode.previousSibling.querySelector('ul').getBoundingClientRect();
    const [x, y] = [from.left + from.width / 2, from.top + from.height / 2];
    return (sign.textContent + getComputedStyle(sign, '::before').content).includes('←')
        ? to.right <= x && to.top <= y && y <= to.bottom
        : to.bottom <= y && to.left <= x && x <= to.right;
})"""


def test_arrows_point_at_boxes_and_opened_stacks_are_in_view_at_any_width(site, page, expect):
    site.report(node2=site.hung_job())
    page.goto(site.url)
    arrows = page.locator(".incident .arrow")
    expect(arrows).to_have_count(1)
    for width in 1300, 700, 360:
        page.set_viewport_size({"width": width, "height": 500})
        until(lambda: arrows.evaluate_all(ARROWS_POINT_AT_BOXES))

    page.get_by_role("button", name="Compare stacks").click()
    give_token(page, site.token)
    expect(page.locator(".incident .frames")).to_be_in_viewport()
    page.goto(f"{site.url}#group=train&worker=rank-2")
    expect(page.locator("#rate polyline")).to_have_count(1)
    button = page.get_by_role("button", name="Show stacks")
    button.evaluate("button => button.scrollIntoView({block: 'end'})")
    button.press("Enter")
    expect(page.locator("#stacks .frames")).to_be_in_viewport()


def test_the_tooltip_follows_its_worker_and_arrow_keys_move_among_tiles(site, page, expect):
    many = [site.worker(f"w-{n}", group="large") for n in range(64)]
    site.report(node1=many, node2=[site.worker(f"t-{n}", group="small") for n in range(12)])
    page.goto(site.url)
    tiles = page.locator("#map .tile")
    tiles.first.focus()
    for key, name in (
        ("ArrowRight", "t-1"),
        ("ArrowDown", "t-6"),
        ("ArrowLeft", "t-5"),
        ("ArrowUp", "t-0"),
        ("End", "t-11"),
    ):
        page.keyboard.press(key)
        expect(page.locator(".tile:focus b")).to_have_text(name)

    page.locator(".cell").first.focus()
    expect(page.locator("#tip")).to_have_text("w-0 on node1healthy")
    site.report(node1=[site.worker("w-0", "idle", "large"), *many[1:]])
    expect(page.locator("#tip")).to_have_text("w-0 on node1idle")


def test_a_lost_daemon_and_its_new_token_are_explained(site, page, expect):
    site.report(node1=[site.worker("a")])
    page.goto(f"{site.url}#group=train&worker=a")
    page.get_by_role("button", name="Show stacks").click()
    give_token(page, site.token)
    expect(page.locator("#stacks .frames")).to_have_count(1)

    page.route("**/ui/stacks?*", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Take again").click()
    expect(page.locator("#stacks")).to_contain_text("No stacks: the daemon does not answer")
    page.route("**/ui/worker?*", lambda route: route.abort())
    expect(page.locator("#verdict")).to_have_text("It cannot be shown: the daemon does not answer.")
    page.unroute("**/ui/worker?*")

    site.replace_token()
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#stacks")).to_contain_text(
        f"It changes when the daemon restarts. Paste the content of {site.guard.token_path}"
    )
