"""What only S3 has: presigned URLs, and inputs that are given by their URL."""

import gzip
import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from gpuyard import Client, RefusedError
from tests.support import Yard, story
from tests.support.programs import free_port

MIB = 2**20
LIST = """
    import os, pathlib
    print([path.read_text() for path in sorted(pathlib.Path(os.environ["GPUYARD_INPUTS"], "d").iterdir())])
"""
SHOW = "import os; print(open(os.environ['GPUYARD_INPUTS'] + '/d', 'rb').read(9))"


def put_directly(http, data, promised=None):
    plan = http.post("/v1/uploads", params={"size": promised or len(data)}).json()
    for at, url in enumerate(plan["urls"]):
        httpx.put(url, content=data[at * plan["part_size"] :][: plan["part_size"]], trust_env=False).raise_for_status()
    return plan["id"]


def test_large_download_is_redirected_to_a_url_that_a_browser_only_saves(on_s3, seaweed):
    small, large = (on_s3.http.post("/v1/files?name=a.html", content=b"x" * size).json() for size in (9, 8 * MIB))
    assert on_s3.http.get(f"/v1/files/{small['id']}/content").status_code == 200
    reply = on_s3.http.get(f"/v1/files/{large['id']}/content")
    assert (reply.status_code, reply.headers["Location"].startswith(seaweed.endpoint)) == (307, True)
    sent = httpx.get(reply.headers["Location"], trust_env=False)
    assert (sent.headers["Content-Type"], len(sent.content)) == ("application/octet-stream", 8 * MIB)
    assert sent.headers["Content-Disposition"].startswith("attachment")
    assert httpx.get(reply.headers["Location"].partition("?")[0], trust_env=False).status_code == 403


def test_large_files_of_a_job_do_not_pass_through_the_server(on_s3, tmp_path):
    def bytes_read():
        return sum(process.io_counters().read_chars for process in on_s3.part("gunicorn"))

    (tmp_path / "in").write_bytes(data := os.urandom(40 * MIB))
    program = "import os, shutil; shutil.copy(os.environ['GPUYARD_INPUTS'] + '/d', os.environ['GPUYARD_OUTPUTS'])"
    before = bytes_read()
    job = on_s3.run(program, inputs={"d": tmp_path / "in"}).wait(60)
    assert job.load("d") == data
    assert bytes_read() - before < 20 * MIB


def test_upload_that_is_short_or_anothers_is_refused(on_s3):
    data = os.urandom(9 * MIB)
    done = {"sha256": hashlib.sha256(data).hexdigest()}
    short = on_s3.http.post("/v1/files", params={"upload": put_directly(on_s3.http, data, len(data) + 1), **done})
    assert (short.status_code, short.json()["code"]) == (409, "upload_incomplete")
    done["upload"] = put_directly(on_s3.http, data)
    assert on_s3.http_as(on_s3.new_token()).post("/v1/files", params=done).status_code == 404
    first, again = (on_s3.http.post("/v1/files", params=done).json() for _ in range(2))
    assert first["sha256"] == again["sha256"] == done["sha256"]


def test_direct_upload_of_stored_bytes_is_not_kept_may_be_repeated_and_brings_back_lost_ones(on_s3, seaweed):
    before, data = on_s3.stored(), os.urandom(9 * MIB)
    file = on_s3.http.post("/v1/files", content=data).json()
    (key,) = on_s3.stored() - before
    for is_lost in (False, True):
        if is_lost:
            seaweed.s3.delete_object(Bucket="yard", Key=key)
        done = {"upload": put_directly(on_s3.http, data), "sha256": file["sha256"]}
        assert [on_s3.http.post("/v1/content", params=done).status_code for _ in range(2)] == [204, 204]
        assert on_s3.stored() - before == {key}
        assert on_s3.http.get(f"/v1/files/{file['id']}/content", follow_redirects=True).content == data


def test_claiming_a_checksum_does_not_open_that_file_in_a_workers_cache(on_s3):
    private = on_s3.http.post("/v1/files", content=b"private!!" * MIB).json()
    assert "private!!" in on_s3.run(SHOW, inputs={"d": private["id"]}).wait(60).logs()
    http = on_s3.http_as(token := on_s3.new_token("trusted"))
    claim = {"upload": put_directly(http, b"something" * MIB), "sha256": private["sha256"]}
    job = on_s3.run(
        SHOW, inputs={"d": http.post("/v1/files", params=claim).json()["id"]}, client=Client(on_s3.url, token)
    )
    assert (job.wait(60).state, job.logs()) == ("failed", "")
    assert "checksum" in job.failure["message"]


def test_glob_or_folder_is_read_in_order_without_its_bookkeeping(on_s3, seaweed):
    for name in ("part-10.csv", "part-2.csv", "_SUCCESS", "deeper/part-3.csv"):
        seaweed.put(f"open/set/{name}", name.encode())
    for given, names in {
        "s3://yard/open/set/": ["part-2.csv", "part-10.csv"],
        "s3://yard/open/set/part-?.csv": ["part-2.csv"],
        "s3://yard/open/set/**/*.csv": ["deeper/part-3.csv", "part-2.csv", "part-10.csv"],
    }.items():
        job = on_s3.run(LIST, inputs={"d": given}).wait(60)
        assert [url.partition("?etag=")[0] for url in job.data["spec"]["inputs"]["d"]] == [
            f"s3://yard/open/set/{name}" for name in names
        ]
        assert job.logs() == f"{sorted(names, key=lambda name: name.rpartition('/')[2])}\n"


def test_command_clusters_shards_in_a_bucket_and_checks_them_at_submit(on_s3, seaweed):
    for part in range(2):
        rows = "x,y\n" + "".join(f"{row + 100 * part},1\n" for row in range(5))
        seaweed.put(f"also/{part} é.csv.gz", gzip.compress(rows.encode()), ContentEncoding="gzip")
    refused = on_s3.cli("submit", "kmeans", "s3://yard/also/*.csv.gz", "--clusters", 11)
    assert (refused.returncode, "more than the 10 rows" in refused.stderr) == (2, True)
    done = on_s3.cli("submit", "kmeans", "s3://yard/also/*.csv.gz", "--clusters", 2, "--json")
    assert '"inertia": 20.0' in done.stdout, done.stderr


@pytest.mark.parametrize("size", [9, 9 * MIB])
def test_object_that_changes_after_submit_fails_the_job_and_is_not_read(on_s3, seaweed, size):
    url = seaweed.put("open/changing", b"a" * size)
    on_s3.client.drain("w1")
    job = on_s3.run(SHOW, inputs={"d": url})
    seaweed.put("open/changing", b"b" * size)
    on_s3.client.drain("w1", False)
    assert (job.wait(60).failure["code"], job.logs()) == ("bad_input", "")
    assert f"{url} has changed" in job.failure["message"]
    with pytest.raises(RefusedError, match="has changed since it was pinned"):
        job.retry()
    assert on_s3.run(SHOW, inputs={"d": url}).wait(60).logs() == "b'bbbbbbbbb'\n"


@pytest.mark.parametrize(
    "url",
    [
        "s3://yard/closed/a",
        "s3://yard/opener/a",
        "s3://yard/open*/a",
        "s3://yard/open/../closed/a",
        "s3://yard/closed/a?etag=0cc175b9c0f1b6a831c399e269772661",
        "s3://yard/open/storage/identity",
        "s3://yard/open/storage/",
        "s3://*/open/a",
        "s3://yard",
        "s3://",
    ],
)
def test_url_outside_the_listed_prefixes_is_refused(on_s3, seaweed, url):
    seaweed.put("closed/a", b"a")
    seaweed.put("opener/a", b"a")
    with pytest.raises(RefusedError, match="is not where jobs may read"):
        on_s3.run(SHOW, inputs={"d": url})


def test_glob_does_not_reach_into_the_servers_own_storage(on_s3):
    with pytest.raises(RefusedError, match="there is no file in"):
        on_s3.run(SHOW, inputs={"d": "s3://yard/open/*/identity"})


def test_no_prefix_is_allowed_by_default(on_folder):
    with pytest.raises(RefusedError, match="GPUYARD_S3_INPUTS"):
        on_folder.run(SHOW, inputs={"d": "s3://yard/open/a"})


def test_files_go_through_the_server_where_the_bucket_is_out_of_others_reach(tmp_path, seaweed):
    settings = {
        "GPUYARD_STORAGE": "s3://yard/private",
        "GPUYARD_S3_DIRECT_FROM": "8MiB",
        "GPUYARD_S3_PUBLIC_ENDPOINT": f"http://127.0.0.1:{free_port()}",
    }
    (tmp_path / "in").write_bytes(data := os.urandom(9 * MIB))
    program = "import os, shutil; shutil.copy(os.environ['GPUYARD_INPUTS'] + '/d', os.environ['GPUYARD_OUTPUTS'])"
    with Yard(tmp_path, lease=30, **settings, **seaweed.variables).up() as yard:
        job = yard.run(program, inputs={"d": tmp_path / "in"}).wait(60)
        assert Client(yard.url, yard.token).job(job.id).load("d") == data


def test_first_server_of_a_store_says_so_when_its_bucket_does_not_answer(on_s3):
    away = {"GPUYARD_REDIS_URL": f"{on_s3.redis_url}/1", "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"}
    refused = on_s3.cli("server", "--port", "0", **away)
    assert (refused.returncode, "cannot use S3" in refused.stderr, "Traceback" in refused.stderr) == (2, True, False)


def test_name_with_brackets_is_taken_as_it_is_and_a_folder_of_folders_is_explained(on_s3, seaweed):
    assert on_s3.run(SHOW, inputs={"d": seaweed.put("open/b[1].csv", b"own")}).wait(60).logs() == "b'own'\n"
    seaweed.put("open/hive/day=1/a.csv", b"1")
    with pytest.raises(RefusedError, match=r"write s3://yard/open/hive/\*\*"):
        on_s3.run(SHOW, inputs={"d": "s3://yard/open/hive/"})


class Archive(BaseHTTPRequestHandler):
    """A bucket in another region, whose objects can be seen and not read."""

    def do_HEAD(self):
        self.send_response(200)
        for header in {"ETag": '"abc"', "Content-Length": "9", "x-amz-bucket-region": "eu-south-2"}.items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.send_response(403)
        self.end_headers()
        self.wfile.write(b"<Error><Code>InvalidObjectState</Code><Message>Archived</Message></Error>")


def test_archived_object_fails_its_job_at_once_and_urls_are_signed_for_the_buckets_region(tmp_path, seaweed):
    with ThreadingHTTPServer(("127.0.0.1", 0), Archive) as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        settings = seaweed.variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{bucket.server_port}"}
        with Yard(tmp_path, GPUYARD_S3_INPUTS="s3://cold", **settings).up() as yard:
            job = yard.run(SHOW, inputs={"d": "s3://cold/a"}).wait(60)
            assert ([code for _, code in story(job)], "archived" in job.failure["message"]) == (["bad_input"], True)
            sign = "from gpuyard_api.storage.s3_client import *\n"
            sign += "print(Client(None).signed('get_object', [locate('cold/a')], 9))"
            signed = subprocess.run([sys.executable, "-c", sign], env=yard.environment, capture_output=True, text=True)
            assert "%2Feu-south-2%2F" in signed.stdout, signed.stderr
        bucket.shutdown()
