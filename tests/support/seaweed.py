"""SeaweedFS's S3 on loopback, which checks signatures as S3 does."""

import json
import os
import subprocess
from contextlib import suppress

import botocore.config
import botocore.exceptions
import botocore.session

from tests.support import eventually
from tests.support.programs import free_port, program

_PORTS = ["master.port", "volume.port", "filer.port", "s3.port"]


class Seaweed:
    def __init__(self, folder, host="127.0.0.1"):
        """`host` is the address to listen on."""
        self._host = host
        self._folder, key, secret = folder, "gpuyard-test", os.urandom(16).hex()
        rights = ["Admin", "Read", "Write", "List"]
        identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": rights}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._ports = {name + grpc: free_port() for name in _PORTS for grpc in ("", ".grpc")}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        config = botocore.config.Config(request_checksum_calculation="when_required", retries={"max_attempts": 0})
        self.s3 = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            config=config,
        )

    def __enter__(self):
        command = [program("weed"), "server", "-ip=127.0.0.1", f"-ip.bind={self._host}", "-s3"]
        command += [f"-dir={self._folder}", f"-s3.config={self._folder / 's3.json'}", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=100", "-master.peers=none", "-master.telemetry=false"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        try:
            eventually(self._takes_writes, 90)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _takes_writes(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            with suppress(self.s3.exceptions.BucketAlreadyOwnedByYou, self.s3.exceptions.BucketAlreadyExists):
                self.s3.create_bucket(Bucket="yard")
            return self.put("ready", b"ready")

    def put(self, key, data, **more):
        self.s3.put_object(Bucket="yard", Key=key, Body=data, **more)
        return f"s3://yard/{key}"

    def keys(self, prefix):
        return {entry["Key"] for entry in self.s3.list_objects_v2(Bucket="yard", Prefix=prefix).get("Contents", ())}
