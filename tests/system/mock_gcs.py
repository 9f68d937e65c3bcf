"""The XML API of Google Cloud Storage, with the bucket `models`, and a token service."""

import base64
import gzip
import hashlib
import json
import re
import time
import uuid
from dataclasses import dataclass
from email.utils import formatdate
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

import google_crc32c
from mocks import Answer, Server, ranged

TOKEN, ACCOUNT, SUBJECT = "ya29.never-log-this", "reader@test.invalid", "a workload's token"
PAGE = 400
KEPT_HEADERS = ("content-type", "content-encoding", "cache-control", "x-goog-meta-")
CONDITION = "x-goog-if-generation-match"


@dataclass
class Object:
    data: bytes
    generation: int
    headers: dict

    def __post_init__(self):
        self.etag, self.time = f'"{hashlib.md5(self.data).hexdigest()}"', 1_700_000_000 + self.generation


def error(status, code):
    return Answer(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())


def xml(root, inside, **headers):
    return Answer(
        200,
        f'<?xml version="1.0"?><{root} xmlns="http://doc.s3.amazonaws.com/2006-03-01">{inside}</{root}>'.encode(),
        headers,
    )


def issuer(token):
    claims = token.split(".")[1] if token.count(".") == 2 else "e30"
    return json.loads(base64.urlsafe_b64decode(claims + "==")).get("iss")


class Gcs:
    scheme, bucket, keeps_old_versions = "gs", "models", False

    def __init__(self):
        self.objects, self.old, self.uploads, self.generation = {}, [], {}, 0
        self.server = Server(self.answer)
        self.url, self.servers = self.server.url, [self.server]
        self.env = {"STORAGE_EMULATOR_HOST": self.url, "GOOGLE_OAUTH_ACCESS_TOKEN": TOKEN}

    def put(self, key, data, headers=None):
        with self.server.lock:
            if self.keeps_old_versions and key in self.objects:
                self.old.append((key, self.objects[key]))
            self.generation += 1
            kept = {name: value for name, value in (headers or {}).items() if name.startswith(KEPT_HEADERS)}
            self.objects[key] = Object(data, self.generation, kept)
        return data

    def put_described(self, key, data, content_type, cache_control, metadata):
        fields = {f"x-goog-meta-{name}": value for name, value in metadata.items()}
        self.put(key, data, {"content-type": content_type, "cache-control": cache_control, **fields})

    def description(self, key):
        headers = self.objects[key].headers
        metadata = {name[12:]: value for name, value in headers.items() if name.startswith("x-goog-meta-")}
        return headers["content-type"], headers["cache-control"], metadata

    def get(self, key):
        return self.objects[key].data

    def keys(self, prefix):
        return sorted(key[len(prefix) :] for key in list(self.objects) if key.startswith(prefix))

    def remove_all(self, prefix):
        self.objects = {key: each for key, each in self.objects.items() if not key.startswith(prefix)}
        self.old.clear()

    def answer(self, request):
        if request.path == "/token":
            form = dict(parse_qsl(request.body.decode()))
            granted = {"access_token": TOKEN, "expires_in": 3600, "token_type": "Bearer", "issued_token_type": "x"}
            return Answer(200, json.dumps(granted).encode()) if form["subject_token"] == SUBJECT else Answer(400)
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token != TOKEN and issuer(token) != ACCOUNT:
            return error(401, "AuthenticationRequired")
        bucket, _, key = request.path[1:].partition("/")
        if bucket != "models":
            return error(404, "NoSuchBucket")
        if not key:
            return self.list(request.query)
        if request.method == "PUT" and "x-goog-copy-source" not in request.headers:
            if request.headers["content-md5"] != base64.b64encode(hashlib.md5(request.body).digest()).decode():
                return error(400, "BadDigest")
        if request.query.keys() & {"uploads", "uploadId"}:
            return self.in_parts(request, key)
        return self.read(request, key) if request.method in ("GET", "HEAD") else self.change(request, key)

    def list(self, query):
        prefix, after = query["prefix"], bytes.fromhex(query.get("continuation-token", "")).decode()
        if "versions" in query:
            return xml(
                "ListBucketResult",
                "<IsTruncated>false</IsTruncated>" + "".join(self.describe("Version", *old) for old in self.old),
            )
        folder = re.compile(re.escape(prefix) + ("[^/]*/?" if "delimiter" in query else ".*"), re.DOTALL)
        names = sorted({found[0] for key in self.objects if (found := folder.match(key)) and found[0] > after})
        page, text = names[: min(PAGE, int(query["max-keys"]))], ""
        for name in page:
            is_folder = "delimiter" in query and name.endswith("/") and name != prefix
            text += (
                f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
                if is_folder
                else self.describe("Contents", name, self.objects[name])
            )
        if len(page) < len(names):
            text += f"<NextContinuationToken>{page[-1].encode().hex()}</NextContinuationToken>"
        return xml("ListBucketResult", f"<IsTruncated>{str(len(page) < len(names)).lower()}</IsTruncated>{text}")

    def describe(self, tag, key, found):
        modified = time.strftime("%Y-%m-%dT%H:%M:%S.123Z", time.gmtime(found.time))
        fields = {"Key": escape(key), "Generation": found.generation, "LastModified": modified}
        fields |= {"ETag": found.etag, "Size": len(found.data)}
        return f"<{tag}>{''.join(f'<{name}>{value}</{name}>' for name, value in fields.items())}</{tag}>"

    def read(self, request, key):
        found = self.objects.get(key)
        if "generation" in request.query:
            found = next((old for _, old in self.old if str(old.generation) == request.query["generation"]), None)
        if not found:
            return error(404, "NoSuchKey")
        if request.headers.get("if-match", found.etag) != found.etag:
            return error(412, "PreconditionFailed")
        headers = {"etag": found.etag, "x-goog-generation": found.generation}
        if request.method == "HEAD":
            headers["x-goog-hash"] = f"crc32c={base64.b64encode(google_crc32c.Checksum(found.data).digest()).decode()}"
        headers["last-modified"] = formatdate(found.time, usegmt=True)
        if found.headers.get("content-encoding") == "gzip" and "gzip" not in request.headers.get("accept-encoding", ""):
            return Answer(200, gzip.decompress(found.data), {**headers, "etag": f"W/{found.etag}"})
        return ranged(request, found.data, headers | found.headers)

    def change(self, request, key):
        generation = str(self.objects[key].generation if key in self.objects else 0)
        if request.method == "DELETE" and key not in self.objects:
            return error(404, "NoSuchKey")
        if request.headers.get(CONDITION, generation) != generation:
            return error(412, "PreconditionFailed")
        if request.method == "DELETE":
            del self.objects[key]
            return Answer(204)
        if "x-goog-copy-source" not in request.headers:
            self.put(key, request.body, request.headers)
            return Answer(200, b"", {"etag": self.objects[key].etag})
        source = self.objects.get(unquote(request.headers["x-goog-copy-source"]).removeprefix("models/"))
        if not source:
            return error(404, "NoSuchKey")
        if request.headers.get("x-goog-copy-source-if-match", source.etag) != source.etag:
            return error(412, "PreconditionFailed")
        self.put(
            key,
            source.data,
            request.headers if request.headers.get("x-goog-metadata-directive") == "REPLACE" else source.headers,
        )
        return xml("CopyObjectResult", f"<ETag>{self.objects[key].etag}</ETag>")

    def in_parts(self, request, key):
        if request.headers.keys() & {CONDITION, "if-match", "if-none-match", "x-goog-copy-source"}:
            return error(400, "NotImplemented")
        if "uploads" in request.query:
            self.uploads[upload := f"{uuid.uuid4()}+/="] = {}
            return xml("InitiateMultipartUploadResult", f"<UploadId>{upload}</UploadId>")
        if (parts := self.uploads.get(request.query["uploadId"])) is None:
            return error(404, "NoSuchUpload")
        if request.method == "PUT":
            part = parts[request.query["partNumber"]] = Object(request.body, 0, {})
            return Answer(200, b"", {"etag": part.etag})
        del self.uploads[request.query["uploadId"]]
        if request.method == "DELETE":
            return Answer(204)
        named = re.findall(r"<PartNumber>(\d+)</PartNumber><ETag>(.*?)</ETag>", request.body.decode())
        assert all(parts[number].etag == etag for number, etag in named)
        self.put(key, b"".join(parts[number].data for number, _ in named))
        return xml("CompleteMultipartUploadResult", f"<ETag>{self.objects[key].etag}</ETag>")

    def stop(self):
        self.server.stop()
