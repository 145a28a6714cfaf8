"""Credentials in a URL open it, and are neither stored nor printed."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import slotgraph as sg
from slotgraph.executor.data.files.opening import expand_paths
from slotgraph.executor.system.credentials import redacted, with_credentials
from slotgraph.executor.system.locations import as_path
from tests.executor.system.test_locations import CSV, invoke

FILES = {"/clicks.csv": CSV, "/sites.csv": "site,kind\n" + "".join(f"s{n},k{n % 2}\n" for n in range(6))}


class Private(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, _, query = self.path.partition("?")
        login = f"Basic {base64.b64encode(b'ann:hunter2').decode()}"
        is_allowed = self.headers.get("Authorization") == login or query == "v=1&sig=hunter2"
        body = FILES.get(path, "").encode() if is_allowed else b""
        self.send_response(200 if body else 404 if is_allowed else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Private) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    "url",
    [
        "sftp://ann:hunter2@one.invalid:22/a.csv",
        "ftp://ann:hunter2@x@two.invalid/a@b.csv",
        "s3://key:hunter2/+x@bucket/a.csv",
        "https://hunter2@three.invalid/a.csv",
        "https://four.invalid/a.csv?X-Amz-Credential=hunter2%2F1&X-Amz-Expires=60&X-Amz-Signature=hunter2",
        "zip://a.csv::https://ann:hunter2@five.invalid/all.zip?token=hunter2b",
        "https://six.invalid/ann's day.csv?token=12:hunter2",
        "https://six.invalid/a?next=https://b&api_key=hunter2",
    ],
)
def test_secrets_are_hidden_and_put_back(url):
    assert "hunter2" not in redacted(url) + redacted(f"cannot read {url}: it is gone") + redacted(repr([url]))
    assert with_credentials(redacted(redacted(url))) == url


@pytest.mark.parametrize(
    "url",
    [
        "https://a.invalid:8080/a@b.csv?download=true",
        "abfs://container@account.invalid/a.csv",
        "sftp://ann@a.invalid/a:b@c",
        "s3://bucket/key=1/day?.csv",
        "ann:b@c.csv",
    ],
)
def test_other_urls_stay_as_they_are(url):
    assert redacted(url) == url


def test_urls_that_differ_in_a_secret_stay_apart_and_no_secret_goes_to_another_host():
    urls = [f"https://seven.invalid/get?key={name}" for name in "ab"]
    assert [with_credentials(each) for each in list(map(redacted, urls))] == urls
    with pytest.raises(sg.StorageError, match="stored without its credentials"):
        with_credentials(redacted(urls[0]).replace("seven", "eight"))


@pytest.mark.parametrize("form", ["http://ann:hunter2@{}/{}", "http://{}/{}?v=1&sig=hunter2"])
def test_a_job_stores_and_prints_no_credentials(form, host, tmp_path):
    clicks, sites, absent = (form.format(host, f"{name}.csv") for name in ("clicks", "sites", "absent"))
    job = ("--model", "lr", "--train", clicks, "--valid", clicks, "--join", sites, "--join-key", "site")
    said = invoke("train", *job, "--epochs", 1, "--out", tmp_path / "run").output
    said += invoke("train", *job, "--epochs", 2, "--out", tmp_path / "run").output
    said += invoke("eval", tmp_path / "run", clicks, "--report", tmp_path / "report.html").output
    said += invoke("check-data", clicks).output
    with pytest.raises(sg.DataError, match="absent") as error:
        invoke("predict", tmp_path / "run", absent)
    assert "resuming" in said and "hunter2" not in said + str(error.value)
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


def test_a_path_opens_with_its_credentials_and_prints_without(host):
    path = as_path(f"http://ann:hunter2@{host}/clicks.csv")
    assert path.read_text() == CSV and "hunter2" not in f"{path} {path!r}"


def test_credentials_that_a_driver_would_take_for_a_bucket_are_refused(s3):
    for use in (as_path, expand_paths):
        with pytest.raises(sg.StorageError, match=r"s3://key:REDACTED@.* in the environment"):
            use(f"s3://key:hunter2/x@{s3.bucket}/a.csv")
