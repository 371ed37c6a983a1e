import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import pydicom
import pytest
import requests
from dicom_fixtures import add_study
from model_fixtures import TALL_BOX, save_dicom
from pydicom.uid import ExplicitVRLittleEndian, UltrasoundImageStorage
from pynetdicom import AE
from toy_model import make_blob_image

from mmdet_wsal.serving.spool import MAX_ATTEMPT_COUNT, Spool

pytestmark = pytest.mark.slow


@pytest.fixture
def ports(find_free_port):
    return {name: find_free_port() for name in ("node", "pacs", "pacs_http")}


@pytest.fixture
def start_node(start_server, ports, tmp_path):
    def start_process(*arguments):
        addresses = ("--dicom-port", ports["node"], "--destination", f"ORTHANC@127.0.0.1:{ports['pacs']}")
        return start_server(*addresses, "--spool-dir", tmp_path / "spool", *arguments)

    return start_process


@pytest.fixture
def run_orthanc(ports, tmp_path, wait_until, pytestconfig):
    """Run Orthanc with the configuration and the forwarding script of docs/deployment.md, and yield its URL."""
    executable = shutil.which("Orthanc", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not executable:
        pytest.skip("needs Orthanc")
    manual = (pytestconfig.rootpath / "docs/deployment.md").read_text(encoding="utf-8")
    (tmp_path / "forward.lua").write_text(re.search(r"```lua\n(.*?)```", manual, re.DOTALL)[1])
    config = json.loads(re.search(r'```json\n(\{\n  "DicomAet".*?)```', manual, re.DOTALL)[1])
    config["DicomModalities"]["wsal"][2] = ports["node"]
    config |= {"DicomPort": ports["pacs"], "HttpPort": ports["pacs_http"]}
    (tmp_path / "orthanc.json").write_text(json.dumps(config))
    url = f"http://127.0.0.1:{ports['pacs_http']}"

    def is_ready():
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/system").ok

    @contextmanager
    def run_process():
        with subprocess.Popen([executable, "orthanc.json"], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(is_ready)
                yield url
            finally:
                process.kill()

    return run_process


def save_image(directory, name="image.dcm", **attributes):
    return add_study(save_dicom(directory / name, make_blob_image(TALL_BOX)), **attributes)


def send_image(port, path, ae_title="SCANNER"):
    """Return the C-STORE status, or None if the association is rejected."""
    entity = AE(ae_title)
    entity.add_requested_context(UltrasoundImageStorage, ExplicitVRLittleEndian)
    association = entity.associate("127.0.0.1", port, ae_title="WSAL")
    if not association.is_established:
        return None
    status = association.send_c_store(pydicom.dcmread(path)).Status
    association.release()
    return status


def list_modalities(url):
    return sorted(series["MainDicomTags"]["Modality"] for series in requests.get(f"{url}/series?expand").json())


def test_node_image_forwarded_by_orthanc_adds_results_to_its_study(start_node, run_orthanc, tmp_path, wait_until):
    node = start_node("--allow-caller", "ORTHANC@127.0.0.1")
    image = save_image(tmp_path, SpecificCharacterSet="ISO_IR 100", PatientName="Secret^Zoë")
    with run_orthanc() as url:
        requests.post(f"{url}/instances", data=image.read_bytes()).raise_for_status()
        wait_until(lambda: list_modalities(url) == ["OT", "SEG", "SR", "US"])
        wait_until(lambda: not list(tmp_path.glob("spool/*/*.dcm")))
        (study,) = requests.get(f"{url}/studies?expand").json()
    assert study["PatientMainDicomTags"]["PatientName"] == "Secret^Zoë"
    node.terminate()
    node.wait(60)
    assert "SECRET" not in node.log_path.read_text().upper()


def test_node_killed_while_pacs_is_down_delivers_after_restart(start_node, run_orthanc, ports, tmp_path, wait_until):
    node = start_node()
    assert send_image(ports["node"], save_image(tmp_path, "first.dcm")) == 0
    wait_until(lambda: "unavailable" in node.log_path.read_text())
    assert send_image(ports["node"], save_image(tmp_path, "second.dcm")) == 0
    node.kill()
    node.wait()
    start_node()
    with run_orthanc() as url:
        wait_until(lambda: list_modalities(url) == ["OT", "OT", "SEG", "SEG", "SR", "SR"])


def test_node_unknown_caller_oversized_and_corrupt_images_do_not_stop_it(start_node, ports, tmp_path, wait_until):
    start_node("--allow-caller", "SCANNER@127.0.0.1", "--allow-caller", "REMOTE@127.0.0.2", "--max-file-mb", 1)
    image = save_image(tmp_path)
    assert send_image(ports["node"], image, "OTHER") is None
    assert send_image(ports["node"], image, "REMOTE") is None
    oversized = add_study(save_dicom(tmp_path / "large.dcm", make_blob_image(size=(1200, 1000))))
    assert send_image(ports["node"], oversized) == 0xA700
    assert send_image(ports["node"], save_image(tmp_path, "short.dcm", PixelData=bytes(10))) == 0
    assert send_image(ports["node"], image) == 0
    wait_until(lambda: len(list(tmp_path.glob("spool/outbox/*.dcm"))) == 3)
    assert sorted(path.suffix for path in tmp_path.glob("spool/failed/*")) == [".dcm", ".txt"]


def test_spool_image_that_repeatedly_stops_server_moves_to_failed(tmp_path):
    spool = Spool(tmp_path / "spool")
    spool.add_image(save_image(tmp_path))
    attempts = [spool.start_attempt(*spool.list_images()) for _ in range(MAX_ATTEMPT_COUNT + 1)]
    assert all(attempts[:-1]) and attempts[-1] is None
    assert not spool.list_images() and len(list(spool.failed.glob("*.dcm"))) == 1
