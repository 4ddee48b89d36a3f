"""The operator's labelling page, in Chromium."""

import http.server
import threading
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from cefhri.config.settings import load_config
from cefhri.labelling.page import LiveFrame, serve_page
from cefhri.storage.cell import open_clip_store, open_model_store
from dev_support.browser import HTML_LIKE_NAME, PASSWORD, HttpClient, log_in
from dev_support.crop_clips import make_crop_clip
from dev_support.synthetic import COLORS, make_frames
from dev_support.waiting import wait_until
from edge_models.roi import Region
from edge_models.schema import normalize_label
from edge_models.video.encoding import encode_mp4
from fl_coordinator.web.password import PasswordFile

CLIP_COUNT = 9


@pytest.fixture
def store(config):
    """The clips of the cell "press": red, green and blue in turn, each of 3.2 s after 1.6 s of context."""
    store = open_clip_store(config, "press")
    PasswordFile(store.directory).set_password(PASSWORD)
    for index in range(CLIP_COUNT):
        frames = make_frames(list(COLORS)[index % 3], 24, index)
        store.add_clip(encode_mp4(frames, 5), duration_s=3.2, context_duration_s=1.6)
    return store


@pytest.fixture
def page(browser_page, config, store, engine):
    with serve_page(config, "press", port=0) as url:
        yield log_in(browser_page, url)


def wait_for_current_clip(page):
    """Wait until the page is idle and shows a clip, and return its id."""
    page.wait_for_selector("body[aria-busy=false] #stage video")
    return int(page.get_attribute("#stage", "data-clip"))


def get_annotations(store):
    return {clip.id: clip.label or "skipped" for clip in store.list_clips() if clip.label or clip.skipped}


def test_one_key_or_tap_labels_skips_confirms_or_undoes(page, store, config):
    first_id = wait_for_current_clip(page)
    page.keyboard.press("2")
    second_id = wait_for_current_clip(page)
    page.tap("#skip")
    third_id = wait_for_current_clip(page)
    assert get_annotations(store) == {first_id: "green", second_id: "skipped"}
    assert len({first_id, second_id, third_id}) == 3

    page.keyboard.press("u")
    assert wait_for_current_clip(page) == second_id
    assert get_annotations(store) == {first_id: "green"}
    page.tap("#undo")
    assert wait_for_current_clip(page) == first_id
    assert get_annotations(store) == {}
    expect(page.locator("#undo")).to_be_disabled()

    # These clips were added without embeddings, so the page computes them.
    compatibility_hash = open_model_store(config, "press").base_model.manifest.compatibility_hash
    wait_until(lambda: not store.embeddings.list_unembedded_clip_ids(compatibility_hash))
    store.set_labels({1: "red", 2: "green", 3: "blue", 4: "red", 5: "green", 6: "blue"})

    def reload_and_get_confirmable_clip():
        page.reload()
        clip_id = wait_for_current_clip(page)
        return clip_id if page.is_enabled("#confirm") else None

    # A busy cell loads its pool in the background, and suggests nothing until that is done.
    clip_id = wait_until(reload_and_get_confirmable_clip)
    suggestion = page.inner_text("#confirm span").removeprefix("Confirm: ")
    page.keyboard.press("Enter")
    wait_for_current_clip(page)
    assert get_annotations(store)[clip_id] == suggestion


def test_clip_annotated_elsewhere_or_removed_is_unchanged_and_the_page_advances(page, store):
    first_id = wait_for_current_clip(page)
    store.set_labels({first_id: "red"})
    page.keyboard.press("s")
    second_id = wait_for_current_clip(page)
    expect(page.locator("#notice")).to_contain_text("answered elsewhere")
    # The page must not notice the removal by itself.
    page.route("**/api/revisions*", lambda route: None)
    store.remove_clips([second_id])
    page.keyboard.press("2")
    assert wait_for_current_clip(page) not in (first_id, second_id)
    assert get_annotations(store) == {first_id: "red"}


def test_forgotten_video_leaves_an_open_page(page, store):
    current_id = wait_for_current_clip(page)
    expect(page.locator("#upcoming video")).to_have_count(5)
    page.wait_for_function("[...document.querySelectorAll('video')].every((video) => video.readyState)")
    upcoming_id = int(page.locator("#upcoming button").first.get_attribute("data-clip"))
    videos = [page.query_selector(f"{parent} video") for parent in ("#stage", "#upcoming")]
    (upcoming_clip,) = store.get_clips([upcoming_id])
    store.remove_clips([current_id])
    shortened_mp4 = encode_mp4(make_frames("red", 16), 5)
    store.replace_video(replace(upcoming_clip, context_duration_s=0), shortened_mp4)

    for video in videos:
        page.wait_for_function("(video) => !video.isConnected && !video.src", arg=video)
    assert wait_for_current_clip(page) != current_id


def test_second_session_gets_other_clips(page):
    wait_for_current_clip(page)
    first_session_ids = page.eval_on_selector_all(
        "#single-view [data-clip]", "(elements) => elements.map((element) => Number(element.dataset.clip))"
    )
    client = HttpClient(page.url)
    client.log_in()
    second_session_ids = [clip["id"] for clip in client.send_request("/api/clips").json["clips"]]
    assert sorted(first_session_ids + second_session_ids) == list(range(1, CLIP_COUNT + 1))


def test_unseen_clip_cannot_be_labelled_and_a_lost_undo_can_be_retried(page, store):
    first_id = wait_for_current_clip(page)
    # A second tap, 20 ms after the next clip appears.
    page.evaluate("""() => {
        const button = document.querySelector("[data-action=red]");
        const observer = new MutationObserver(() => {
            setTimeout(() => button.click(), 20);
            observer.disconnect();
        });
        observer.observe(document.getElementById("stage"), { childList: true });
    }""")
    page.keyboard.press("1")
    wait_for_current_clip(page)
    assert get_annotations(store) == {first_id: "red"}
    page.route("**/api/undo", lambda route: route.abort(), times=1)
    for _ in range(2):
        page.keyboard.press("u")
        wait_for_current_clip(page)
    assert get_annotations(store) == {}

    for clip in store.list_clips():
        store.get_video_path(clip.id).write_bytes(b"corrupted")
    page.reload()
    expect(page.locator("#skip")).to_be_enabled()
    expect(page.locator("[data-action=red]")).to_be_disabled()


def test_clip_loops_without_its_context_frames_and_can_be_trimmed(page, store):
    clip_id = wait_for_current_clip(page)
    page.locator("#trim-start").fill("2")
    page.locator("#trim-end").fill("2.6")
    times_s = page.evaluate("""async () => {
        const times = [];
        for (let index = 0; index < 15; index++) {
            await new Promise((resolve) => setTimeout(resolve, 100));
            times.push(document.querySelector("#stage video").currentTime);
        }
        return times;
    }""")
    assert 2 <= min(times_s) < max(times_s) < 3.5
    assert times_s != sorted(times_s)
    page.tap("[data-action=red]")
    wait_for_current_clip(page)
    (trimmed_clip,) = store.list_clips(labelled=True)
    assert (trimmed_clip.duration_s, trimmed_clip.context_duration_s) == (0.6, 1.6)
    assert get_annotations(store) == {clip_id: "skipped", trimmed_clip.id: "red"}
    page.keyboard.press("u")
    assert wait_for_current_clip(page) == clip_id
    assert get_annotations(store) == {}
    assert len(store.list_clips()) == CLIP_COUNT


def measure_region(element, parent):
    """Return the position of the locator `element` in fractions of the locator `parent`."""
    inner, outer = (
        Region(box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"])
        for box in (element.bounding_box(), parent.bounding_box())
    )
    return outer.map_to_inside(inner)


def test_crop_clip_shows_its_box_and_map_in_sync_with_the_video(page, store):
    wait_for_current_clip(page)
    expect(page.locator(".person-box")).to_have_count(0)
    assert HttpClient(page.url).send_request("/api/geometry?clip=1").status == 401
    store.remove_clips(range(1, CLIP_COUNT + 1))
    frames = make_crop_clip("red", 24)
    store.add_clip(frames.encode(5), duration_s=3.2, context_duration_s=1.6, framing="people")
    page.reload()
    wait_for_current_clip(page)
    video, frame_map = page.locator("#stage video"), page.locator("#stage .frame-map")
    page.wait_for_function(
        "(startLeft) => document.querySelector('.frame-map .person-box').offsetLeft > startLeft",
        arg=frame_map.locator(".person-box").evaluate("(element) => element.offsetLeft"),
    )
    for index in (9, 21):
        video.evaluate(
            """(video, timeS) => new Promise((resolve) => {
                video.playbackRate = 0;
                video.addEventListener("seeked", resolve, { once: true });
                video.currentTime = timeS;
            })""",
            (index + 0.5) / 5,
        )
        box = Region(*frames.boxes[index])
        expected_box = Region(*frames.windows[index]).map_to_inside(box)
        actual_box = measure_region(page.locator("#stage .player .person-box"), video)
        np.testing.assert_allclose(actual_box, expected_box, atol=0.004)
        np.testing.assert_allclose(
            measure_region(frame_map.locator(".person-box"), frame_map), box, atol=0.02
        )
    page.tap("text=Many")
    expect(page.locator("#grid .person-box")).to_be_visible()
    assert page.locator("#grid video").bounding_box()["width"] >= 128


def test_tap_on_an_upcoming_clip_makes_it_current(page):
    first_id = wait_for_current_clip(page)
    tile = page.locator("#upcoming button").last
    tile_id = int(tile.get_attribute("data-clip"))
    tile.tap()
    assert wait_for_current_clip(page) == tile_id
    expect(page.locator("#upcoming button").first).to_have_attribute("data-clip", str(first_id))


def test_grid_labels_clips_in_bulk_and_marks_pseudo_labels(page, store):
    store.set_pseudo_labels({1: "red", 2: "green"})
    wait_for_current_clip(page)
    page.tap("text=Many")
    for clip_id in (3, 6, 9):
        page.tap(f"body[aria-busy=false] #grid [data-clip='{clip_id}']")
    page.keyboard.press("3")
    expect(page.locator("#grid button")).to_have_count(CLIP_COUNT - 3)
    assert get_annotations(store) == dict.fromkeys((3, 6, 9), "blue")
    expect(page.locator("[data-action=blue] small")).to_have_text("3")

    page.select_option("#view", "model")
    expect(page.locator("#grid span")).to_have_text(["green (model-labelled)", "red (model-labelled)"])
    page.tap("#select-all")
    page.tap("#confirm")
    expect(page.locator("#grid-empty")).to_be_visible()
    assert [get_annotations(store)[clip_id] for clip_id in (1, 2)] == ["red", "green"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_grid_is_paginated_and_filtered_by_action(page, store):
    mp4 = store.get_video_path(1).read_bytes()
    for label in ["red"] * 20 + ["green"] * 2:
        store.add_clip(mp4, duration_s=3.2, label=label)
    wait_for_current_clip(page)
    page.tap("text=Many")
    page.select_option("#view", "labelled")
    tiles = page.locator("#grid button")
    for button_text, expected_count in (("Older", 2), ("Newest", 20)):
        expect(page.locator("#next-page")).to_have_text(button_text)
        page.tap("#next-page")
        expect(tiles).to_have_count(expected_count)
    page.select_option("#action-filter", "green")
    expect(tiles).to_have_text(["green", "green"])
    expect(page.locator("#next-page")).to_be_hidden()


def test_labels_are_downloaded_and_uploaded(page, store, tmp_path):
    wait_for_current_clip(page)
    page.tap("text=Import and export")
    with page.expect_download() as download:
        page.tap("a:text('CSV')")
    exported_text = download.value.path().read_text("utf-8-sig")
    path = tmp_path / "labels.csv"
    for label, expected_message in (("purple", "not one of the actions"), ("Red", "Imported 1 labels")):
        path.write_text(exported_text.replace("\n4,,", f"\n4,{label},"))
        page.set_input_files("#file", path)
        expect(page.locator("#notice")).to_contain_text(expected_message)
    assert get_annotations(store) == {4: "red"}


def test_live_view_shows_the_latest_frame_and_its_prediction(browser_page, config, store, engine):
    frames = [None]
    live_view = SimpleNamespace(get_latest_frame=lambda camera_index: frames[camera_index])
    with serve_page(config, "press", port=0, live_view=live_view) as url:
        page = log_in(browser_page, url)
        expect(page.locator("#live p")).to_contain_text("No decisions are coming")
        _, jpeg = cv2.imencode(".jpg", make_frames("red", 1)[0])
        frames[0] = LiveFrame(jpeg.tobytes(), {"label": "red", "score": 0.9, "version": 3})
        expect(page.locator("#live p")).to_have_text("red, 90%, by version 3")
        expect(page.locator("#live img")).to_be_visible()


def test_another_origin_on_the_machine_can_neither_load_a_clip_nor_log_the_operator_out(page, store):
    url = page.url
    html = f"""<video src="{url}api/video?clip=1"></video>
        <form method="post" action="{url}logout"></form>""".encode()

    class OtherOriginHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + html)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), OtherOriginHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        page.wait_for_function("document.querySelector('video').error")
        page.evaluate("document.forms[0].submit()")
        expect(page.locator("body")).to_contain_text("did not come from this page")
        server.shutdown()
    page.goto(url)
    assert wait_for_current_clip(page)


def test_action_name_is_rendered_as_text(browser_page, config, config_path, store, base_model, monkeypatch):
    config = config.with_overrides(actions=[HTML_LIKE_NAME, "green", "blue"])
    # Reuses the base model of the default actions, to save building another.
    model_store = open_model_store(load_config(config_path), "press")
    monkeypatch.setattr("cefhri.labelling.page.open_model_store", lambda *_: model_store)
    with serve_page(config, "press", port=0) as url:
        page = log_in(browser_page, url)
        clip_id = wait_for_current_clip(page)
        page.keyboard.press("1")
        expect(page.locator("#notice")).to_contain_text(HTML_LIKE_NAME)
        assert get_annotations(store) == {clip_id: normalize_label(HTML_LIKE_NAME)}
        expect(page.locator("#actions span").first).to_have_text(HTML_LIKE_NAME)
        assert page.evaluate("window.ran") is None
        assert page.locator("img").count() == 0
