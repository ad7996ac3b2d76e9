"""The page, in headless Chromium."""

import shutil

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

import scopefuse
from scopefuse.testing import build, name_scope

MARKUP = '<img src=x onerror="document.title=1"><!--{{script}}'


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    # Without a path, Playwright launches its own build.
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def show(browser, tmp_path):
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def show(model, fragment="", transform=scopefuse.fuse, **settings):
        transform(model, **settings).save_report(path := tmp_path / "report.html")
        page.goto(path.as_uri() + fragment)
        return page

    yield show
    page.close()
    assert not errors and len(requests) == 1


def network(x):
    with name_scope("encoder/act"):
        x = x * x.sigmoid()
    with name_scope("encoder/almost"):
        x = x * (1.01 * x).sigmoid()
    with name_scope("head"):
        return np.sin(x)


def list_box_labels(page, side, kind=""):
    return page.locator(f"#{side} .box{kind}:not(.outside) text").all_text_contents()


@pytest.mark.parametrize("format", ["onnx", "tensorflow"])
def test_the_tree_leads_to_a_scope_before_and_after(show, format):
    page = show(build(network, format, x=(2, 8)), "#encoder", wrap="head", target="function")
    expect(page.locator("#kinds .fused")).to_have_text("1 Silu")
    expect(page.locator(".row:has(.dot.unchecked) .name")).to_have_text("head")
    toggle = page.locator(".row", has_text="encoder").locator(".toggle")
    for row_count in (3, 5):
        toggle.click()
        expect(page.locator(".row")).to_have_count(row_count)
    page.locator(".row:has(.dot.fused) .name").click()
    assert (list_box_labels(page, "before", ".fused"), list_box_labels(page, "after")) == (["Sigmoid", "Mul"], ["Silu"])
    page.fill("#search", "ALMOST")
    page.locator(".row:has(.dot.missed) .name").click()
    expect(page.locator(".finding.missed").first).to_contain_text("differs from Silu by")
    expect(page.locator(".finding.missed")).to_contain_text("would be Silu without the Mul by 1.01")
    assert list_box_labels(page, "before", ".missed") == ["Mul"] and list_box_labels(page, "after") == list_box_labels(
        page, "before"
    )


def test_inline_layers_and_unverified_lowerings_are_shown(show):
    class VendorKernel:
        @scopefuse.hookimpl
        def scopefuse_lowerings(self):
            return [scopefuse.lowering("Mish", "onnx")(lambda b, x: b.op("Act", x, domain="com.example"))]

    def compute(x):
        with name_scope("mish"):
            x = x * np.tanh(x.softplus())
        with name_scope("silu"):
            return x * x.sigmoid()

    model = build(compute, x=(2, 8))
    fused = scopefuse.fuse(model, plugins=[VendorKernel()])
    lowered, inline = fused.report.fusions
    assert inline.note and f"as inline: {inline.note}" in str(fused.explain("silu"))
    assert lowered.unverified and f"unverified lowering: {lowered.unverified}" in str(fused.explain("mish"))
    page = show(model, "#silu", plugins=[VendorKernel()])
    expect(page.locator(".finding.inline")).to_contain_text(inline.note)
    assert list_box_labels(page, "after", ".inline") == list_box_labels(page, "before") == ["Sigmoid", "Mul"]
    page.locator(".row:has(.dot.unchecked) .name", has_text="mish").click()
    expect(page.locator(".finding.unchecked")).to_contain_text(lowered.unverified)


def test_a_function_appears_under_each_of_its_callers(show):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18, "my": 1]>
        g (float[2,8] x) => (float[2,8] y) { one = my.Act(x)  y = my.Act(one) }
        <domain: "my", opset_import: ["": 18]> Act (a) => (b) { s = Sigmoid(a)  b = Mul(a, s) }""")
    page = show(model, "#y", target="function")
    assert (list_box_labels(page, "before", ".fused"), list_box_labels(page, "after")) == (["Sigmoid", "Mul"], ["Silu"])
    expect(page.locator(".finding.fused")).to_have_count(1)


def test_a_converted_model_has_its_near_misses_and_its_onnx_nodes(show):
    model = build(network, "tensorflow", x=(2, 8))
    page = show(model, "#encoder", scopefuse.convert, target="onnx-standard")
    expect(page.locator(".finding.missed")).to_contain_text("would be Silu without the Mul by 1.01")
    assert list_box_labels(page, "after", ".fused") == ["Swish"]


def test_names_stay_text(show):
    page = show(build(name_scope(f"{MARKUP}</script>")(network), x=(2, 8)))
    page.locator(".name", has_text=MARKUP).click()
    expect(page.locator("#path")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0 and page.title() == "model · scopefuse"


def build_stack(slopes):
    def compute(x):
        for index, slope in enumerate(slopes):
            with name_scope(f"layers.{index}/act"):
                x = x * (x if slope is None else slope * x).sigmoid()
            with name_scope(f"layers.{index}/mix"):
                x = np.sin(x)
        return x

    return build(compute, x=(2, 8))


def test_a_class_is_shown_once_and_a_member_with_another_outcome_separately(show):
    page = show(build_stack([None] * 9 + [1.01] + [None] * 10), skip_scopes=["layers.3"], target="function")
    names = ["layers.{0..2,4..8,10..19}", "layers.3", "layers.9"]
    expect(page.locator(".row .name")).to_have_text(["(root)", *names])
    expect(page.locator(".row .count")).to_have_text(["\N{MULTIPLICATION SIGN}18"])
    assert sorted(list_box_labels(page, "before")) == sorted(names)
    expect(page.locator(".finding")).to_have_count(3)
    page.locator(".finding.fused").click()
    page.locator("#previous").click()
    expect(page.locator("#position")).to_have_text("18 of 18: Silu in layers.19/act")
    assert (list_box_labels(page, "before"), list_box_labels(page, "after")) == (["Sigmoid", "Mul"], ["Silu"])
    page.fill("#search", "mix")
    expect(page.locator(".row")).to_have_count(3)


def test_the_keyboard_reaches_every_member_of_a_class(show):
    page = show(build_stack([None] * 3), target="function")

    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)

    press_keys("/", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowDown", "Enter", "]")
    expect(page.locator("#path button")).to_have_text(["model", "layers.1", "act"])
    assert page.url.endswith("#layers.1/act")
    page.locator("#before .box").first.focus()
    press_keys("ArrowDown")
    expect(page.locator("#before .status")).to_contain_text("layers.1/act/sigmoid · Sigmoid · float32[2, 8]")
    press_keys("Escape")
    expect(page.locator("#path button").last).to_have_text("layers.1")
    page.go_back()
    expect(page.locator("#path button").last).to_have_text("act")


@pytest.mark.parametrize("name", ["block_{0}/n{1}", "n{1}"], ids=["wide", "flat"])
def test_only_a_window_of_a_large_model_is_built(show, name):
    def spell_index(index):
        """Without digits, the scopes form no class."""
        return str(index).translate(str.maketrans("0123456789", "abcdefghij"))

    nodes = [
        onnx.helper.make_node("Sin", [f"t{i}"], [f"t{i + 1}"], name.format(spell_index(i // 2), i)) for i in range(5000)
    ]
    x, y = (onnx.helper.make_tensor_value_info(f"t{i}", onnx.TensorProto.FLOAT, [2]) for i in (0, 5000))
    page = show(onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", [x], [y])))
    page.locator("#before .more", has_text="later").click()
    expect(page.locator("#before h3")).to_contain_text("81\N{EN DASH}160")
    assert page.locator("*").count() < 3000
