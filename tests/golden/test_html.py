"""The HTML report in a real browser."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from hangdoctor.model.diagnosis import Lane
from hangdoctor.report import FORMATS
from tests.golden import diagnoses
from tests.programs import program

CONTRASTS = """() => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((c) => c / 255)
    .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4))
    .reduce((sum, c, at) => sum + c * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const ratios = [...document.querySelectorAll("main *, aside *")]
    .filter((node) => node instanceof HTMLElement && [...node.childNodes].some((child) => child.nodeType === 3))
    .map((node) => light(getComputedStyle(node).color) / light(behind(node)));
  return [light(behind(document.body)) > 0.5, Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)))];
}"""


@pytest.fixture(scope="module")
def browser():
    executable = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def opened(browser, tmp_path):
    @contextmanager
    def open_report(diagnosis, **options):
        """The page must load nothing but itself, and log no error."""
        file = tmp_path / "report.html"
        file.write_text(FORMATS["html"](diagnosis), encoding="ascii")
        assert file.stat().st_size < 5_000_000
        page = browser.new_page(offline=True, **options)
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.goto(file.as_uri())
        yield page
        page.close()
        assert events == [file.as_uri()]

    return open_report


@pytest.mark.parametrize("name", diagnoses.EXAMPLES)
def test_finding_comes_first(opened, name):
    diagnosis = diagnoses.EXAMPLES[name]()
    first = diagnosis.findings[0].message.replace("`", "") if diagnosis.findings else diagnosis.verdict.value
    with opened(diagnosis) as page:
        expect(page.locator("h1")).to_contain_text(first)
        expect(page.locator("h1")).to_be_in_viewport()


def test_a_stragglers_work_is_plotted_above_its_peers(opened):
    with opened(diagnoses.slow(diagnoses.HOSTILE)) as page:
        expect(page.locator("main")).to_contain_text("500 ms late in each step")
        own, peers = (page.locator(f".plot polyline.{name}").bounding_box() for name in ("own", "peers"))
        assert own["y"] < peers["y"] and own["width"] > 100


def test_a_clean_rehearsal_lists_the_lines_that_never_ran(opened):
    with opened(diagnoses.rehearsed(diagnoses.HOSTILE)) as page:
        expect(page.locator("h1")).to_contain_text("over 20 optimizer steps")
        expect(page.locator("main")).to_contain_text("7 of the 9 communicating lines")
        expect(page.get_by_role("listitem").last).to_contain_text("train.py:46: <img src=x")


def test_a_provoked_finding_opens_with_its_premise(opened):
    with opened(diagnoses.provoked()) as page:
        expect(page.locator("h1")).to_contain_text("if rank 1 runs out of memory in step 2, then only rank 0 calls")


def test_timeline_opens_on_the_divergence(opened):
    with opened(diagnoses.rank0_only(), viewport={"width": 1280, "height": 1200}) as page:
        expect(page.get_by_role("rowheader")).to_have_text(["rank 0", "ranks 1-2"])
        mine, theirs = page.locator(".divergent").all()
        expect(mine).to_be_in_viewport(ratio=0.9)
        assert mine.bounding_box()["x"] == theirs.bounding_box()["x"]
        expect(page.locator(".call").first).not_to_be_in_viewport()
        page.get_by_text("Zoom out").click(click_count=2)
        expect(page.locator(".call").first).to_be_in_viewport()


def test_click_on_an_edge_shows_its_stack_and_source(opened):
    with opened(diagnoses.rank0_only()) as page:
        expect(page.locator(".arrow text")).to_have_text(["train.py:15", "train.py:29"])
        page.locator(".arrow").last.click()
        expect(page.locator("aside .marked")).to_contain_text("dist.barrier()")
        page.locator(".arrow").first.click()
        page.locator("aside").get_by_role("button", name="train.py:28").click()
        expect(page.locator("aside .marked")).to_contain_text("epoch_seconds")


def test_keyboard_reaches_calls_stacks_and_edges(opened):
    with opened(diagnoses.rank0_only()) as page:
        focused = page.locator(":focus")

        def press(*keys):
            for key in keys:
                page.keyboard.press(key)

        press(*["Tab"] * 7)  # two sides, three buttons and the search come before the timeline
        expect(focused).to_contain_text("all_reduce float32[]")
        press("ArrowDown", "ArrowLeft")
        expect(page.locator("aside")).to_contain_text("ranks 1-2, call 25")
        press("d", "s")
        expect(page.locator("aside :focus")).to_have_text("train.py:29")
        press("Escape", "Tab", "Enter")
        expect(page.locator("aside h2")).to_contain_text("rank 0 waits for ranks 1-2")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_legible_in_each_scheme(opened, scheme):
    with opened(diagnoses.rank0_only(), color_scheme=scheme) as page:
        is_light, least_contrast = page.evaluate(CONTRASTS)
    assert is_light == (scheme == "light")
    assert least_contrast >= 4.5


def test_text_from_the_job_stays_text(opened):
    with opened(diagnoses.hostile(), bypass_csp=True) as page:
        for control in page.locator("main .side, main .call, main .item, .arrow").all():
            control.dispatch_event("click")
            expect(page.locator("aside h2")).to_contain_text("<img src=x")
        expect(page.locator("h1")).to_contain_text(r'</script> ]]><a b="&amp;"/> \x1b[31mred')
        expect(page.locator("img, a")).to_have_count(0)
        assert page.evaluate("window.ran") is None


def test_4096_unlike_ranks_stay_usable(opened):
    with opened(diagnoses.crowded(4096)) as page:
        expect(page.get_by_text("4,032 more lanes")).to_be_visible()
        expect(page.locator(".node").nth(7)).to_contain_text("4,089 other ranks")
        page.get_by_label("Find rank").fill("31")
        page.keyboard.press("Enter")
        expect(page.locator("aside")).to_contain_text("rank 31, call 150")


def test_long_texts_are_cut_to_the_size_limit(opened):
    diagnosis = diagnoses.rank0_only()
    calls = tuple(replace(call, text="<" * 5000) for call in diagnosis.lanes[0].calls)
    with opened(replace(diagnosis, lanes=tuple(Lane((rank,), calls) for rank in range(64)))) as page:
        expect(page.get_by_text("more lanes are left out")).to_be_visible()


def test_without_scripts_it_is_the_text_report(browser, tmp_path):
    (tmp_path / "report.html").write_text(FORMATS["html"](diagnoses.crashed("<b>bold</b>")))
    page = browser.new_page(java_script_enabled=False)
    page.goto((tmp_path / "report.html").as_uri())
    assert "FileNotFoundError: <b>bold</b>" in page.locator("pre").inner_text()
