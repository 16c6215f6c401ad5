"""The HTML report of an evaluation. What a model wrote is shown, and never obeyed."""

import re
import shutil

import pytest

from sft_core import SftError
from sft_core.data.results import Comparison, Evaluation, Generation, Scores
from sft_core.report.evaluation import claim_evaluation_report, write_evaluation_report

SCRIPT = '"></title></pre><script>document.title = "ran"</script><img src="x" onerror="document.title = \'ran\'">'
TOKEN = "ghp_" + "Zk3Vq8LmT2xW9bNc4RfY7uHd1JsP6aGe0oKi"


def evaluation(scores, model="tuned", source="a", text="An answer.", **fields):
    """With an answer for each of the scores."""
    texts = {"source": source, "prompt": text, "reference": text, "generated": text, "stopped": False}
    answers = [Generation(origin=f"{source}:{place}", scores=own, **texts) for place, own in enumerate(scores)]
    summary = Scores(rows=9, generated=len(answers), chrf=40, label=0.5, intervals={"label": (0.25, 0.7)})
    return Evaluation(dataset_version="v1", model=model, sources={source: summary}, generations=answers, **fields)


def difference(value, low, high, verdict, detectable=0.1):
    interval = {"low": low, "high": high, "detectable": detectable}
    return Comparison(score=0.5 + value, against=0.5, difference=value, verdict=verdict, groups=9, **interval)


def page_of(result, tmp_path):
    write_evaluation_report(result, str(tmp_path / "report.html"))
    return (tmp_path / "report.html").read_text("utf-8")


def answers_by_heading(page):
    sections = re.findall(r'(?s)<section class="answers">\s*<h2>(.*?)</h2>(.*?)</section>', page)
    return {heading: [int(n) for n in re.findall(r"<code>a:(\d+)</code>", body)] for heading, body in sections}


def test_a_changed_verdict_comes_before_any_change_in_wording(tmp_path):
    ours = [(1, 50), (1, 99), (1, 10), (0, 60), (0, 30)]
    theirs = [(1, 50), (1, 5), (0, 9), (1, 61), (0, 90)]
    ours, theirs = ([{"number": number, "chrf": chrf} for number, chrf in side] for side in (ours, theirs))
    page = page_of(evaluation(ours, against=evaluation(theirs, "base")), tmp_path)
    assert answers_by_heading(page) == {"Most worsened": [3, 4], "Most improved": [2, 1]}


def test_one_model_shows_its_ten_worst_answers_on_any_scale(tmp_path):
    page = page_of(evaluation([{"reward": 1000.0 * n - 5000} for n in reversed(range(15))]), tmp_path)
    assert answers_by_heading(page) == {"The worst answers": list(range(14, 4, -1))}
    assert "25.0% to 70.0%" in page


def test_a_comparison_of_one_group_with_no_answers_and_a_loss_on_one_side_is_shown(tmp_path):
    base = evaluation([], "base")
    base.sources["a"].loss = 2.5
    comparison = {"label": difference(0, None, None, "unclear", None)}
    page = page_of(evaluation([], against=base, comparison=comparison), tmp_path)
    assert ("one group gives none" in page, ">2.5<" in page, answers_by_heading(page)) == (True, True, {})


def test_a_long_text_keeps_its_end_and_no_part_of_a_secret(tmp_path):
    text = f"{'Start. ' * 2000}{TOKEN} {'x' * 1172} The end."
    page = page_of(evaluation([{"chrf": 1}], text=text), tmp_path)
    assert (page.count("The end."), TOKEN[-12:] in page, len(page) < 20_000) == (3, False, True)


def test_a_report_replaces_only_an_evaluations_report(tmp_path):
    url = str(tmp_path / "report.html")
    claim_evaluation_report(url)
    page = page_of(evaluation([]), tmp_path)
    claim_evaluation_report(url)
    (tmp_path / "report.html").write_text(page.replace("<title>Evaluation", "<title>Dataset"), "utf-8")
    with pytest.raises(SftError, match="is there already"):
        claim_evaluation_report(url)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser_a_models_text_stays_text_and_intervals_are_drawn_where_they_lie(tmp_path):
    from playwright.sync_api import sync_playwright

    names = {"model": SCRIPT, "source": SCRIPT, "text": f"{SCRIPT}\x1b[31m\x00\u202e\ud800 {{{{ 7 * 7 }}}} {'w' * 300}"}
    comparison = {
        "label": difference(0.2, 0.1, 0.3, "better"),
        SCRIPT: difference(-0.2, -0.3, -0.1, "worse"),
        "number": difference(0.05, -0.1, 0.2, "unclear"),
    }
    fields = {"against": evaluation([{SCRIPT: 1}], **names), "comparison": comparison, "notes": [SCRIPT]}
    # Without its content policy, so that the escaping is tested by itself.
    html = re.sub(r"<meta http-equiv[^>]*>", "", page_of(evaluation([{SCRIPT: 0}], **names, **fields), tmp_path))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": 380, "height": 800}), []
        page.on("request", lambda request: requests.append(request))
        page.set_content(html)
        assert (page.title(), requests) == (f"Evaluation {SCRIPT}", [])
        assert page.locator("script, img").count() == 0
        shown = rf"{SCRIPT}\x1b[31m\x00\u202e\ud800 {{{{ 7 * 7 }}}} {'w' * 300}"
        assert page.locator(".answer pre").all_inner_texts() == [shown] * 4
        assert page.evaluate("document.documentElement.scrollWidth") <= 380

        sides = []
        for plot in page.locator("#comparison .plot").all():
            zero, interval = (plot.locator(part).bounding_box() for part in (".zero", ".interval"))
            sides.append((interval["x"] > zero["x"], interval["x"] + interval["width"] > zero["x"]))
        assert sides == [(True, True), (False, False), (False, True)]
        browser.close()
