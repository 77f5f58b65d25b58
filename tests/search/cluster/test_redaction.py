import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protoprop.support.errors import InputError
from search.privacy import redact
from search.space import load_space


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://ann:hunter2@db:5432/mlflow", "postgresql://***@db:5432/mlflow"),
        ("s3://AKIA1:a/b+c@d@bucket/runs failed", "s3://***@bucket/runs failed"),
        ("https://ghp_abc@example.org/x.git", "https://***@example.org/x.git"),
        ("redis://:hunter2@host", "redis://***@host"),
        ("s3://b/p?region=eu&secret_key=abc&x=1", "s3://b/p?region=eu&secret_key=***&x=1"),
        ("https://h/f?X-Amz-Signature=f00&sig=abc", "https://h/f?X-Amz-Signature=***&sig=***"),
        ("HF_TOKEN=hf_aB3dE6gH9jK2 protoprop", "HF_TOKEN=*** protoprop"),
        ("https://h/f?access_token=abc", "https://h/f?access_token=***"),
        ("host=db password='hunter2' port=1", "host=db password='***' port=1"),
        ("AWS_SECRET_ACCESS_KEY=abc protoprop", "AWS_SECRET_ACCESS_KEY=*** protoprop"),
        ("{'Authorization': 'Bearer abc.def'}", "{'Authorization': 'Bearer ***'}"),
    ],
)
def test_credentials_are_masked_and_the_rest_stays_readable(text, expected):
    assert redact(text) == expected
    assert redact(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/runs?endpoint_override=10.0.0.1:9000&scheme=http",
        "http://host:5000/api/users/ann@example.org",
        "hf://timm/resnet18@main and ann@example.org",
        "sqlite:////home/ann/mlflow.db",
        "--set lr=5e-4 --set data.split=4:6 sorted(key=len)",
        "--set n_tokens=16 --set pool_token=cls --set 'n_tokens=[16,32,64,128]'",
    ],
)
def test_text_without_credentials_is_left_alone(text):
    assert redact(text) == text


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text(string.ascii_letters + string.digits + string.punctuation, max_size=12))
def test_a_password_is_masked_whatever_it_holds(password):
    assert redact(f"at mysql://ann:x{password}@db/runs") == "at mysql://***@db/runs"


def test_values_of_secret_variables_are_masked_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalrXUtn")
    monkeypatch.setenv("HF_TOKEN", "wJalrXUtn-longer")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", "/etc/ray/file")
    monkeypatch.setenv("USE_TOKEN", "1")
    text = "refused wJalrXUtn and wJalrXUtn-longer, 1 time; see /etc/ray/file"
    assert redact(text) == "refused *** and ***, 1 time; see /etc/ray/file"


@pytest.mark.parametrize("key", ["checkpoints.storage", "resources.data_storage"])
def test_storage_with_credentials_is_refused_without_repeating_them(key, tmp_path):
    section, name = key.split(".")
    file = tmp_path / "space.yaml"
    file.write_text(f"data: {{root: 'builtin:shapes'}}\n{section}:\n  {name}: s3://a:hunter2@b/c\n")
    with pytest.raises(InputError, match=r"space.yaml:3.*AWS_SECRET_ACCESS_KEY") as refusal:
        load_space(file)
    assert "hunter2" not in str(refusal.value)


def test_a_piece_of_the_tracking_password_is_masked_outside_its_uri(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://lab:Xy7kQp2zLm/9w@127.0.0.1:9")
    assert redact("'lab:Xy7kQp2zLm' is not a valid host") == "'lab:***' is not a valid host"
