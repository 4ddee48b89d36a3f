"""The page node, with a real recognizer, camera and browser."""

import re
import subprocess

import pytest
from playwright.sync_api import expect

from cefhri.storage.cell import open_clip_store
from dev_support.browser import PASSWORD, log_in
from dev_support.synthetic import make_frames, write_config, write_video
from fl_coordinator.web.password import PasswordFile


def test_the_operator_sees_the_live_view_and_labels_a_clip_that_was_just_recorded(
    probe, config, base_model, browser_page, tmp_path
):
    clip_store = open_clip_store(config, probe.cell)
    PasswordFile(clip_store.directory).set_password(PASSWORD)
    probe.start_node("page", "--port", 0)
    probe.start_node("recognizer")
    url = probe.wait_until(lambda: re.search(r"http://\S+", probe.processes.read_log("page")))[0]
    assert not probe.node.count_subscribers("image_annotated")
    page = log_in(browser_page, url)
    expect(page.locator("#live p")).to_contain_text("No decisions are coming")
    expect(page.locator("#empty")).to_be_visible()

    probe.start_node("camera", "--source", write_video(tmp_path / "red.mp4", make_frames("red", 20)))
    probe.wait_until(clip_store.list_clips)
    assert not clip_store.embeddings.list_unembedded_clip_ids(base_model.manifest.compatibility_hash)
    expect(page.locator("#live p")).to_contain_text("by version 0", timeout=30_000)
    page.wait_for_selector("#live img")
    page.wait_for_selector("#stage video")
    page.tap("[data-action=red]")
    probe.wait_until(lambda: clip_store.list_clips(labelled=True))


def test_a_disabled_page_runs_until_a_signal_so_that_launch_does_not_restart_it(probe, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"page": {"enabled": False}})
    process = probe.start_node("page")
    probe.wait_for_log("page", "disabled by `cell.page.enabled`")
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1)
    process.terminate()
    assert process.wait(30) == 0
