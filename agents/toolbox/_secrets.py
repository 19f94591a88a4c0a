"""Which of a project's files usually hold credentials. Source code that merely handles them does not."""

import fnmatch
import re
from pathlib import Path

_NAMES = """
    .git .hg .svn .ssh .aws .azure .gnupg .kube .docker .gcloud .oci .password-store .secrets
    .env .env.* .env-* .env_* *.env .envrc .flaskenv .dev.vars .dev.vars.*
    .netrc _netrc .npmrc .yarnrc.yml .pypirc .git-credentials .dockercfg .dockerconfigjson
    .pgpass pgpass.conf .pg_service.conf .my.cnf .mylogin.cnf .htpasswd htpasswd .htdigest
    .s3cfg .boto .databrickscfg .terraformrc .vault-token .vault_pass* .authinfo .*_history
    kubeconfig *.kubeconfig rclone.conf wp-config.php local.settings.json auth.json
    *.pem *.key *.p8 *.p12 *.pfx *.ppk *.jks *.keystore *.keytab *.kdbx *.ovpn *.secret *.secrets *.token
    *.tfvars *.tfvars.json *.tfstate *.tfstate.*
    id_rsa* id_dsa* id_ecdsa* id_ed25519*
"""
_PRIVATE_NAME = re.compile("|".join(map(fnmatch.translate, _NAMES.split())))

# A file of data or settings is private if its name says so, as secrets.yaml does. secrets.py is not.
_PRIVATE_WORD = re.compile(
    r"(?:^|[._-])(?:credentials?|creds|secrets?|passwords?|passwd|api[_-]?keys?|service[_-]?account(?:key)?)"
    r"(?:$|[._-])|(?:^|[._-])(?:access|auth|refresh|api)[_-]?tokens?(?:$|\.)|^\.?token(?:$|\.)|(?:^|\.)env\."
)
_DATA_SUFFIXES = {
    *("", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties", ".xml"),
    *(".txt", ".csv", ".enc", ".local", ".dev", ".prod", ".production", ".staging"),
}
_BACKUP = re.compile(r"(?:~|\.(?:bak|backup|old|orig|save))$")
_PUBLIC = re.compile(r"\.(?:example|sample|template|pub)$|\.(?:example|sample|template)\.\w+$")
_SECRET_FOLDERS = ("secrets", "credentials")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----(?:\s|\\n){1,40}[\w+/:,-]{9}")


def is_private(place: Path) -> bool:
    """Whether a file or a folder is never listed, searched or read."""
    name = _BACKUP.sub("", place.name.lower())
    if _PUBLIC.search(name):
        return False
    if _PRIVATE_NAME.match(name):
        return True
    says_so = _PRIVATE_WORD.search(name) or place.parent.name.lower() in _SECRET_FOLDERS
    return bool(says_so) and Path(name).suffix in _DATA_SUFFIXES and not place.is_dir()


def holds_private_key(data: bytes) -> bool:
    """Whether a file has a key in it, whatever its name."""
    return _PRIVATE_KEY.search(data) is not None
