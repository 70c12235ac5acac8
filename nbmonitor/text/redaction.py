"""Hides secrets and the home folder in text that is meant to leave this machine."""

import os
import re

_HIDDEN = "[hidden]"

# A tokenizer's special tokens are no secret.
_SECRET_NAME = (
    r"(?:(?<!pad_|eos_|bos_|unk_|sep_|cls_)(?<!mask_)token|secret|passw(?:or)?d|passphrase"
    r"|credentials?|signature|(?<![a-z])sig|(?:api|access|secret|private|account)[_-]?key)"
)
# Each pattern's first group is kept, and the rest of its match is hidden.
_SECRETS = [
    re.compile(pattern)
    for pattern in (
        r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
        r"()(?<![A-Za-z0-9])(?:hf_|gh[pousr]_)[A-Za-z0-9]{16,}",
        r"()(?<![A-Za-z0-9])(?:sk-|github_pat_|glpat-|xox[abprs]-|pypi-|wandb_v1_|AIza)[\w-]{16,}",
        r"()\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
        r"()(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+",
        r"(?i)(\bBearer\s+|\bAuthorization['\"]?\s*[:=]\s*['\"]?(?:Basic|Token)\s+)[\w.~+/=-]{6,}",
        r"(://[^\s/:@]*:)[^\s/]+(?=@)",
        rf"(?i)({_SECRET_NAME}['\"]?\]?\s*[:=]\s*(['\"]))(?:(?!\2).)+",
        rf"(?i)({_SECRET_NAME}(?:\s*=\s*|: )|--[\w-]{{0,30}}{_SECRET_NAME} )[^\s'\"`&,;)=][^\s'\"`&,;)]*",
        r"(login\(\s*(?:key\s*=\s*)?['\"])[^'\"]+",
    )
]


def redact(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(rf"\g<1>{_HIDDEN}", text)
    home = os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111 (`Path.home` raises without a home)
    if not home:
        return text
    # The second spelling is a Windows path inside a `repr`.
    spellings = "|".join(re.escape(spelling) for spelling in (home, home.replace("\\", "\\\\")))
    return re.sub(rf"(?:{spellings})(?![\w-])", "~", text)
