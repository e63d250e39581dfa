"""Credentials that open nothing. Each is put together here, so that no scanner takes this file for a leak."""

import base64
import hashlib


def random_text(length, seed=""):
    digits = base64.b64encode(hashlib.shake_128(seed.encode()).digest(2 * length)).decode()
    return "".join(filter(str.isalnum, digits))[:length]


def leaked(secret, text, piece=6):
    """The pieces of a secret that the text holds."""
    return [secret[n : n + piece] for n in range(len(secret) - piece + 1) if secret[n : n + piece] in text]


PASSWORD = "Tr0ub4" + "dor-x9"
HEX = hashlib.sha1(b"no key").hexdigest()
# The prefix, which may be shown, and the rest.
TOKENS = {
    "hugging face": ("hf" + "_", random_text(34, "hf")),
    "aws": ("AK" + "IA", random_text(16, "aws").upper()),
    "github": ("gh" + "p_", random_text(36, "github")),
    "github, fine-grained": ("github" + "_pat_", f"{random_text(22, 'pat')}_{random_text(59, 'rest')}"),
    "openai": ("sk" + "-", random_text(48, "openai")),
    "anthropic": ("sk" + "-ant-", f"api03-{random_text(40, 'ant')}_{random_text(50, 'more')}"),
    "slack": ("xox" + "b-", f"2048163264-{random_text(24, 'slack')}"),
    "jwt": ("ey" + "J", ".".join(random_text(30, part) for part in "abc")),
}
HF_TOKEN = "".join(TOKENS["hugging face"])
KEY_LINES = [random_text(64, "first"), random_text(64, "second"), random_text(22, "last") + "=="]
PRIVATE_KEY = "\n".join(["-----BEGIN RSA " + "PRIVATE KEY-----", *KEY_LINES, "-----END RSA " + "PRIVATE KEY-----"])
