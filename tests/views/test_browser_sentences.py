"""What a reader of a report sees: ranges and ties, the gate's numbers, sums that add up, and misses."""

import planted_results as planted
from planted_results import curve
from test_browser import browser, pytestmark  # noqa: F401


def test_reports_say_what_their_numbers_show(browser, tmp_path, without_pictures):  # noqa: F811
    knockout = planted.knockout(
        subject=curve(dict.fromkeys(range(20, 27), 0.45)), relation=curve({3: 0.59, 22: 0.6})
    )
    effects = planted.direct_effects([[2.0, 0.5]], biases=1.5, mlps=-3.0)
    story = planted.dissection(
        0.05, 0.005, with_others=[0.04, 0.05], knockout=knockout, direct_effects=effects
    )
    knowledge = planted.knowledge([False] * 4, [True, False, False, False])
    page = browser.new_page(offline=True)

    def shown(result):
        page.goto(result.report(tmp_path / type(result).__name__).as_uri())
        page.wait_for_selector(".js-plotly-plot .gtitle")
        return " ".join(page.inner_text("body").split())

    text = shown(story)
    for sentence, count in {
        "Blocking the subject costs most around layers 20 to 26, a near tie": 1,
        "Blocking the relation costs most around layers 3 and 22, a near tie": 1,
        "Those layers give no order.": 1,
        "falls by 90%, from 0.050 to 0.005. That total effect, 0.045, is under the consistency paper's gate": 1,
        "a total effect that is under the gate": 1,
        "The warning above holds here too.": 2,
        "keeps half or more of its probability with other subjects": 2,
        "+1.00 against the vocabulary's mean: +1.50 from biases, +2.50 from heads and -3.00 from MLPs": 1,
        "5.7 is head 7 of layer 5": 1,
        "evidence of recall": 0,
        "(s)": 0,
    }.items():
        assert text.count(sentence) == count, sentence
    text = shown(knowledge)
    assert (
        "words are the object for 0.0% (0 of 4). Made to choose among the candidates, it picks a right one for 25.0%"
        in text
    )
    assert (
        "the wrong Peru wrong" in text and "the wrong Norway right" in text and "over relations" not in text
    )
    page.close()
