"""What is masked, and its twin: what only looks like a credential."""

import ast

import pytest

from hangdoctor.model.credentials import mask, mask_source
from tests.support.fake_credentials import HEX, HF_TOKEN, KEY_LINES, PASSWORD, PRIVATE_KEY, TOKENS, leaked, random_text

IN_TEXT = [
    "could not connect to postgresql://alice:@@@db.example.com:5432/runs",
    "redis://:@@@cache:6379",
    "403 for url: https://b.s3.example.com/x.pt?X-Amz-Expires=60&X-Amz-Signature=@@&versionId=3",
    "https://a.blob.example.net/c?sv=2024&sig=@@",
    "GET /v1/models?access_token=@@ failed",
    "headers={'Authorization': 'Bearer @@', 'Accept': '*/*'}",
    "Authorization: Basic @@",
    "refused Bearer @@",
    "{'user': 'alice', 'password': '@@', 'lr': 0.1}",
    '{"apiKey":"@@"}',
    r'body: "{\"client_secret\": \"@@\"}"',
    "Namespace(hub_token='@@', lr=0.1)",
    "Config(token=@@, steps=3)",
    "env WANDB_API_KEY=@@ PGPASSWORD=@@ python train.py",
    "AWS_SECRET_ACCESS_KEY = @@",
    "Server=db;Password=@@;Database=runs",
    "x-api-key: @@",
    "train.py --hf-token @@ --password=@@ --lr 0.1",
    "['train.py', '--api_key', '@@', '--lr', '0.1']",
    "curl -s -u alice:@@ https://example.com",
    '`AssertionError` at `assert password == "@@"`',
]
IN_SOURCE = [
    'password = "@@"',
    "self.db_password: str = '@@'  # for now",
    'os.environ["HF_TOKEN"] = "@@"',
    'key = os.environ.get("OPENAI_API_KEY", "@@")',
    'parser.add_argument("--token", type=str, default="@@")',
    'login(token="@@", add_to_git_credential=True)',
    'wandb.login(key="@@")',
    'CONFIG = {\n    "secret": b"@@",\n    "lr": 0.1,\n}',
    'API_KEY = (\n    "@@"\n    "@@"\n)',
    'SECRET = """\n@@\n@@\n"""',
    'password = "@@\\\n@@"',
    'url = f"https://{user}:@@@{host}/data"',
    'os.system("PGPASSWORD=@@ psql")',
    "print(f\"{connect(password='@@')}\")",
    "x = 1  # old api_key: @@",
]
ORDINARY = [
    'tokenizer = AutoTokenizer.from_pretrained("gpt2", eos_token="</s>", pad_token="[PAD]")',
    'image_token = "<|reserved_special_token_250|>"',
    "generate(max_tokens=512, bos_token_id=1, num_tokens=40960000)",
    "token = batch[0]",
    "token = 50256",
    'token = "hello"',
    "key = k_proj(x)",
    'cache_key = "layers.0.attn.k_proj.weight"',
    'login(token=os.environ["HF_TOKEN"])',
    "load(name, token=args.hf_token, use_auth_token=True, api_key=api_key, password=None)",
    'TOKEN_VARIABLE, api_key = "HF_TOKEN", os.getenv("API_KEY")',
    'headers = {"Authorization": f"Bearer {token}"}',
    'url = f"https://{user}:{password}@{host}/data"',
    'fields = ["user", "password", "email"]',
    'password = input("Password: ")',
    'os.system("train --hf-token $HF_TOKEN --password --verbose")',
    "hf_model = hf_hub_download(repo)",
    'store.wait(["/default_pg/0//cuda//0", "key=rank_3/step_10"])',
    f'commit, run = "{HEX}", "123e4567-e89b-12d3-a456-426614174000"',
    'init_process_group(init_method="tcp://node-7:29500")',
    'clone("ssh://git@example.com:22/team/repo.git", "task-specific-classification-head-v2")',
    'raise ValueError("invalid password: try again, or pass a bearer token")',
    'forward_pass = "fused_2d_kernel"',
    'is_key = text.startswith("-----BEGIN " "PRIVATE KEY-----") and verify(text)',
]


@pytest.mark.parametrize("template", IN_TEXT)
def test_a_credential_in_text_is_masked_and_nothing_else(template):
    assert mask(template.replace("@@", PASSWORD)) == template.replace("@@", "***")


@pytest.mark.parametrize("template", IN_SOURCE)
def test_a_credential_in_source_is_masked_and_the_file_still_parses(template):
    masked = mask_source(template.replace("@@", PASSWORD))

    assert masked == template.replace("@@", "***") and ast.parse(masked)


@pytest.mark.parametrize("line", ORDINARY)
def test_ordinary_code_is_unchanged_as_source_and_as_a_line_of_a_log(line):
    assert (mask_source(line), mask(line)) == (line, line)


@pytest.mark.parametrize("service", TOKENS)
def test_a_services_token_is_known_wherever_it_stands_and_wherever_it_is_cut(service):
    prefix, rest = TOKENS[service]

    for lead in ("", "401 for ", "\x1b[31m", "a\\n"):
        assert mask(f"{lead}{prefix}{rest}, sorry") == f"{lead}{prefix}***, sorry"
    assert mask_source(f"use('{prefix}{rest}')") == f"use('{prefix}***')"
    for kept in range(len(rest)):
        for cut in ("", "...", " ... and so on"):
            assert not leaked(rest, mask(f"401 for {prefix}{rest[:kept]}{cut}"), piece=8), kept


def test_what_a_cut_leaves_of_other_credentials_is_masked():
    assert mask(f"no route to https://alice:{PASSWORD[:8]}...") == "no route to https://alice:***..."
    assert mask(f"{{'password': '{PASSWORD[:8]}") == "{'password': '***"
    assert mask(f"a long text ... {HF_TOKEN[-20:]} was refused") == "a long text ... *** was refused"


def test_a_key_of_weights_and_biases_is_known_only_in_a_login():
    assert mask(f"wandb login --relogin {HEX}") == "wandb login --relogin ***"
    assert mask_source(f"wandb.login('{HEX}')\ncheckout('{HEX}')") == f"wandb.login('***')\ncheckout('{HEX}')"


@pytest.mark.parametrize(
    "source",
    [
        f'PEM = """{PRIVATE_KEY}"""\nx = 1',
        f"PEM = {PRIVATE_KEY!r}\nx = 1",
        "PEM = (\n" + "".join(f"    {line!r}\n" for line in PRIVATE_KEY.splitlines(keepends=True)) + ")\nx = 1",
    ],
    ids=["block", "one line", "joined"],
)
def test_a_private_key_is_masked_and_later_lines_keep_their_numbers(source):
    for masked in (mask_source(source), mask(source)):
        assert not any(leaked(line, masked) for line in KEY_LINES)
        assert ast.parse(masked).body[1].lineno == ast.parse(source).body[1].lineno


@pytest.mark.parametrize(
    "piece",
    ["token=", "password='", "://a:", "eyJ", "sk-", "hf_", "?a_", " ... ", "a", " ", 'f"{', "'''", "\\", "--key "],
)
def test_hostile_text_is_got_through(piece):
    """A pattern that is quadratic takes minutes over these."""
    text = piece * (100_000 // len(piece)) + random_text(8)

    assert mask(text) and mask_source(text) and mask_source(f'f"{text}')
