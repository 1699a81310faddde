"""The page of `vla-rl replay` and of recorded groups, from timelines with chosen content."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from browser import chromium
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vla_rl.episode import EpisodeSpec, Footage, Outcome, Timeline, TimelineChunk
from vla_rl.learner.rollout.timelines import action_limits
from vla_rl.normalization import Normalizer
from vla_rl.platforms import RobotPlatform
from vla_rl.reports.pages.timelines import Comparison, Track, write_timelines
from vla_rl.reports.results import Episode
from vla_rl.utils.video import write_video

MARKUP = "\"'></q></script><script>document.title='ran'</script><img src=x.png onerror=\"document.title='ran'\">"
PLATFORM = RobotPlatform(name="arm", action_size=2, chunk_length=4, cameras=["eye"], gripper_dims=[1])
SUITE = SimpleNamespace(tasks=[MARKUP], grippers=[1])
SPEC = EpisodeSpec(0, "validation", 0, 7)
LIMITS = np.array([[-1, -np.inf], [1, np.inf]])


def picture(shade):
    Image.new("RGB", (8, 8), (shade,) * 3).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def episode(actions, video=b"", every=1, success=False):
    """The image before action i has the shade i, and the state is 10 i. It has a frame `every` so many actions."""
    both = np.stack([actions, np.ones(len(actions))], 1)
    chunks = [
        TimelineChunk([picture(i)], both[i : i + 4], 0.0, np.arange(i, i + 4) / 2, np.array([-i]))
        for i in range(0, len(actions), 4)
    ]
    footage = Footage(video, 10, 10.0 * np.arange(0, len(actions) + 1, every)[:, None], None)
    return Outcome(SPEC, success, 0, len(actions), timeline=Timeline(MARKUP, [MARKUP], chunks, LIMITS, footage))


def test_in_a_browser_everything_follows_the_slider_text_stays_text_and_nothing_is_fetched(tmp_path):
    def video(steps, every):
        frames = [np.full((32, 48, 3), 20 * i, np.uint8) for i in range(0, steps + 1, every)]
        write_video(frames, file := tmp_path / "video.mp4", 10)
        return file.read_bytes()

    actions = np.array([0, 0.25, 1, 0.98, -0.999, 0.5, -0.5, 0, 0, 3, 0, 0])
    failed = Episode(task=0, trial=7, success=False, steps=12)
    tracks = [
        Track(MARKUP, episode(actions, video(12, 1)), failed),
        Track("by chunk", episode(actions[:8] / 2, video(8, 4), every=4, success=True), failed),
    ]
    broken = [Track("x", Outcome(SPEC, False, 0, 0, skipped=MARKUP))]
    scenes = [Comparison.of(SUITE, tracks, MARKUP), Comparison.of(SUITE, broken)]
    write_timelines(page := tmp_path / "page.html", MARKUP, MARKUP, scenes, [MARKUP])

    with chromium(tmp_path) as browser:
        browser.open(page)
        for selector in ("h1", "header p", "#warnings li", "q", ".scene > .note"):
            assert browser.each(selector, "e.textContent") == [MARKUP], selector
        assert browser.each("label", "e.textContent") == [MARKUP, "by chunk", "x"]
        assert browser.each(".scene h2", "e.textContent")[0] == f"Task 0 ({MARKUP}), trial 7"
        assert browser.value("document.title") == f"{MARKUP} · vla-rl"
        assert len(browser.each("script", "1")) == 1 and browser.each("[onerror], img:not([data-from])", "1") == []
        assert browser.each(".verdict, .differs", "e.textContent") == [
            "As evaluated.",
            "Differs from the evaluation: failure after 12 actions.",
        ]
        marks = browser.each(".saturated", "12 * e.cx.baseVal.valueInSpecifiedUnits / 100")
        assert marks == pytest.approx([2, 4, 9], abs=0.01)

        browser.value(
            "window.shade = e => { const c = new OffscreenCanvas(8, 8).getContext('2d'); c.drawImage(e, 0, 0, 8, 8);"
            " return c.getImageData(4, 4, 1, 1).data[0] };"
            "window.until = test => new Promise(done => setInterval(() => test() && done(), 20))"
        )
        browser.each("video", "until(() => e.readyState > 1)")
        for step, frames, images, readings in (
            (6, [6, 4], [4, 4], {"Action 0": ["-0.5", "-0.25"], "Proprio 0": ["60", "40"], "Value": ["-4", "-4"]}),
            (11, [11, 8], [8, 4], {"Action 0": ["0", "\u2013"], "Entropy, in nats": ["5.5", "\u2013"]}),
        ):
            browser.each("[type=range]", f"(e.value = {step}, e.dispatchEvent(new Event('input')))")
            # A frame reaches the canvas a moment after its seek has ended.
            wanted = f"{frames}[e.closest('.episode').dataset.track]"
            arrived = f"until(() => Math.round(shade(e) / 20) == {wanted})"
            shown = f"Promise.race([{arrived}, new Promise(done => setTimeout(done, 30000))])"
            assert browser.each("video", f"(await {shown}, Math.round(shade(e) / 20))") == frames
            assert browser.each("img:not([hidden])", "(await e.decode(), shade(e))") == images
            captions = dict(
                browser.each(".curve figcaption", "(t => [t[0], t.slice(1)])([...e.children].map(c => c.textContent))")
            )
            assert captions.items() >= readings.items()
            [cursor] = set(browser.each(".cursor", "e.x1.baseVal.valueInSpecifiedUnits"))
            assert cursor == pytest.approx(100 * step / 12)

        browser.each("[type=range]", "(e.value = 2, e.dispatchEvent(new Event('input')))")
        assert browser.each("button", "(e.click(), e.textContent)") == ["Pause"]
        browser.each("button", "until(() => e.textContent == 'Play')")
        assert browser.each(".transport output", "e.value") == ["action 12 of 12"]
        browser.value("document.querySelector('[type=checkbox]').click()")
        assert browser.each(".actions .curve:first-child polyline", "e.checkVisibility()") == [False, True]

        for width in (1200, 360):
            size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            browser.call("Emulation.setDeviceMetricsOverride", **size)
            assert browser.value("document.documentElement.scrollWidth") <= width
            first, second, _ = browser.each(".episode", "e.getBoundingClientRect().top")
            assert (first == second) == (width == 1200)
        requested = {event["request"]["url"] for event in browser.heard("Network.requestWillBeSent")}
        assert {url for url in requested if not url.startswith("data:")} == {page.as_uri()}
        assert browser.heard("Log.entryAdded") == []


@given(st.lists(st.floats(), min_size=1, max_size=9))
def test_any_actions_are_drawn_inside_their_plot(actions):
    comparison = Comparison.of(SUITE, [Track("", episode(np.array(actions)))])
    for chart, _, marks in (plot for plots in comparison.plots().values() for plot in plots):
        points = [point for line in chart.lines for point in line.points] + [point for _, point in marks]
        assert all(0 <= chart.x(point.step) <= 100 and 0 <= chart.y(point.value) <= 100 for point in points)


def test_an_actions_limits_are_the_narrower_of_the_policys_and_the_envs():
    platform = PLATFORM.model_copy(update={"action_size": 5, "gripper_dims": [4]})
    low, width = np.array([-0.5, -3, 0.2, -0.5, 0]), np.array([2, 3.5, 1e-8, 1, 1])
    ranged, box = Normalizer(low, width, np.array([1, 1, 1, 0, 1], bool), True), np.array([[-1.0] * 5, [1.0] * 5])
    inf = np.inf
    assert action_limits(platform, ranged, box, ()).tolist() == [[-0.5, -1, -inf, -1, -inf], [1, 0.5, inf, 1, inf]]
    assert action_limits(platform, ranged, None, ())[1].tolist() == [1.5, 0.5, inf, inf, inf]
    assert action_limits(platform, ranged, box, (0,))[1].tolist() == [inf, 0.5, inf, 1, inf]
    for other in (None, Normalizer(low, width, ranged.mask, is_range=False)):
        assert action_limits(platform, other, box, ())[1].tolist() == [1, 1, 1, 1, inf]
