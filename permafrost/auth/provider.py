"""Talks to the identity provider. Every call blocks, and importing this module is slow.

joserfc checks a token's signature, and Authlib its claims.
"""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote_plus

import requests
import urllib3
from authlib.common.urls import add_params_to_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken, RefreshIDToken
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from permafrost.auth.tickets import Pending
from permafrost.dialects.refusal import Refusal
from permafrost.tenants.sign_in import Identity, identity_in
from permafrost.tenants.sign_in_settings import SignIn, is_private

CALL_S = 8
KEPT_S = 300  # the provider's description and its signing keys
LEEWAY_S = 120  # between its clock and ours
MAX_BYTES = 1024 * 1024

_ALGORITHMS = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_SCOPES = ("profile", "email", "groups", "offline_access")
_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"
_WAITING = ("authorization_pending", "slow_down")
_ENDED = ("invalid_grant", "access_denied", "expired_token", "interaction_required")
_BAD_TOKEN = (JoseError, ValueError, TypeError, KeyError)

Json = dict[str, Any]


class Provider:
    """A Refusal with status 401 is the provider's no. One with 502 is a fault."""

    def __init__(
        self, settings: SignIn, seconds: Callable[[], float], steady: Callable[[], float]
    ) -> None:
        self.settings = settings
        self._seconds = seconds
        self._steady = steady
        self._kept: dict[str, tuple[float, Json]] = {}

    def address(self, pending: Pending) -> str:
        """Where the browser goes."""
        parameters = {
            **self.settings.parameters,
            "response_type": "code",
            "client_id": self.settings.client_id,
            "redirect_uri": self.settings.redirect_uri,
            "scope": self._scope(),
            "state": pending.state,
            "nonce": pending.nonce,
            "code_challenge": create_s256_code_challenge(pending.verifier),
            "code_challenge_method": "S256",
        }
        endpoint = self._endpoint("authorization_endpoint")
        return str(add_params_to_uri(endpoint, list(parameters.items())))

    def begin_device(self) -> Json:
        if "device_authorization_endpoint" not in self._description():
            raise Refusal(409, "The identity provider gives no device codes. Use --browser.")
        found = self._post("device_authorization_endpoint", {"scope": self._scope()})
        found.setdefault("verification_uri", found.get("verification_url"))  # as Google names it
        needed = "device_code", "user_code", "verification_uri"
        if not all(isinstance(found.get(name), str) for name in needed):
            raise _fault("gave no device code")
        return found

    def redeem(self, pending: Pending, code: str) -> Json:
        """The tokens. While a device code waits for its user, it is only an `error`."""
        form = {"grant_type": _DEVICE_GRANT, "device_code": pending.device_code}
        if not pending.device_code:
            form = {"grant_type": "authorization_code", "code": code}
            form |= {"code_verifier": pending.verifier, "redirect_uri": self.settings.redirect_uri}
        return self._post("token_endpoint", form)

    def refresh(self, token: str) -> Json:
        return self._post("token_endpoint", {"grant_type": "refresh_token", "refresh_token": token})

    def revoke(self, token: str) -> None:
        if "revocation_endpoint" in self._description():
            self._post("revocation_endpoint", {"token": token, "token_type_hint": "refresh_token"})

    def identify(self, tokens: Json, nonce: str, subject: str = "") -> Identity:
        """`subject` is given on a renewal, whose answer need not have an ID token."""
        claims = self._checked(tokens, nonce, subject) if tokens.get("id_token") else {}
        if not (subject := claims.get("sub", subject)) or not isinstance(subject, str):
            raise _fault("gave no ID token with a subject. Is `openid` among the scopes?")
        sources, wanted = [claims], {"email", self.settings.groups_claim}
        if not claims or (wanted - claims.keys() and "userinfo_endpoint" in self._description()):
            bearer = {"authorization": f"Bearer {tokens.get('access_token')}"}
            status, more = self._call(self._endpoint("userinfo_endpoint"), headers=bearer)
            if status != 200 or more.get("sub") != subject:
                raise _fault(f"did not describe that person (status {status})")
            sources.append(more)
        return identity_in(self.settings, subject, sources)

    def _checked(self, tokens: Json, nonce: str, subject: str) -> Json:
        issuer, client = self._description()["issuer"], self.settings.client_id
        options: Any = {"iss": {"essential": True, "value": issuer}}
        params: Json = {"client_id": client, "access_token": tokens.get("access_token")}
        try:
            token = self._decoded(tokens["id_token"])
            if subject:
                first = {"iss": issuer, "sub": subject, "aud": token.claims.get("aud")}
                params["original"] = first | {"nonce": nonce}
            else:
                params["nonce"] = nonce
            kind = RefreshIDToken if subject else CodeIDToken
            kind(token.claims, token.header, options, params).validate(
                int(self._seconds()), LEEWAY_S
            )
        except _BAD_TOKEN as error:
            why = str(error)[:100] if isinstance(error, JoseError) else "it is malformed"
            raise _fault(f"gave an ID token that is not valid ({why})") from None
        return dict(token.claims)

    def _decoded(self, token: str) -> jwt.Token:
        """A token that the keys in hand do not fit may be signed by a new one."""
        url = self._endpoint("jwks_uri")
        registry = JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)

        def decode() -> jwt.Token:
            published: Any = self._document(url)
            return jwt.decode(token, KeySet.import_key_set(published), registry=registry)

        with suppress(*_BAD_TOKEN):
            return decode()
        self._kept.pop(url, None)
        return decode()

    def _scope(self) -> str:
        offered = self._description().get("scopes_supported") or _SCOPES
        scopes = self.settings.scopes or [scope for scope in _SCOPES if scope in offered]
        return " ".join(dict.fromkeys(["openid", *scopes]))

    def _description(self) -> Json:
        found = self._document(f"{self.settings.issuer}/.well-known/openid-configuration")
        if str(found.get("issuer")).rstrip("/") != self.settings.issuer:
            raise _fault(f"calls itself {str(found.get('issuer'))[:200]!a}, which is not `issuer`")
        return found

    def _endpoint(self, name: str) -> str:
        url = self._description().get(name)
        if not (isinstance(url, str) and is_private(url)):
            raise _fault(f"has no {name} that starts with https://")
        return url

    def _document(self, url: str) -> Json:
        now = self._steady()
        kept = {name: entry for name, entry in self._kept.copy().items() if now < entry[0]}
        if url not in kept:
            status, found = self._call(url)
            if status != 200 or not found:
                raise _fault(f"has no JSON at {url} (status {status})")
            kept[url] = now + KEPT_S, found
            self._kept = kept
        return kept[url][1]

    def _post(self, endpoint: str, form: Mapping[str, str]) -> Json:
        client, secret, basic = self.settings.client_id, self.settings.client_secret, None
        form = {**form, "client_id": client}
        methods = self._description().get("token_endpoint_auth_methods_supported")
        if secret and methods and "client_secret_basic" not in methods:
            form["client_secret"] = secret
        elif secret:
            basic = quote_plus(client), quote_plus(secret)
        status, found = self._call(self._endpoint(endpoint), data=form, auth=basic)
        error = str(found.get("error", ""))[:40]
        if (status == 200 and not error) or ("device_code" in form and error in _WAITING):
            return found
        if status < 500 and error in _ENDED:
            raise Refusal(401, f"The identity provider refused the sign-in ({error}).")
        raise _fault(f"answered with status {status} {error!a}")

    def _call(self, url: str, **options: Any) -> tuple[int, Json]:
        method, body = "POST" if "data" in options else "GET", b""
        options["auth"] = options.get("auth") or (lambda request: request)  # never ~/.netrc
        options |= {"timeout": CALL_S, "stream": True, "allow_redirects": False}
        options["verify"] = str(self.settings.ca_file) if self.settings.ca_file else True
        deadline = time.monotonic() + CALL_S
        try:
            with requests.request(method, url, **options) as response:
                while piece := response.raw.read1(65_536, decode_content=True):
                    body += piece
                    if len(body) > MAX_BYTES or time.monotonic() > deadline:
                        raise _fault("gave an answer that is too long or too slow")
        except requests.exceptions.SSLError:
            raise _fault("failed at TLS. For a private authority, set `ca_file`") from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise _fault(f"cannot be reached ({type(error).__name__})") from None
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(body), dict):
                return response.status_code, found
        return response.status_code, {}


def _fault(what: str) -> Refusal:
    return Refusal(502, f"The identity provider {what}{'' if what.endswith('?') else '.'}")
