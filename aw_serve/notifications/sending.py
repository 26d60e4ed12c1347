"""Makes one attempt to hand a notification to a receiver."""

import asyncio
import hmac
import logging
import time
from base64 import b64encode
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import aiohttp

from aw_digits import dumps
from aw_runtime.engine.usercode import in_thread
from aw_serve.notifications.contents import Notification

if TYPE_CHECKING:
    from apprise import Apprise

ATTEMPT_SECONDS = 15


class NotTaken(Exception):
    """The message says why, and has no part of the receiver's URL."""


async def post(url: str, secret: bytes, notification: Notification) -> None:
    """The signature is as Standard Webhooks has it."""
    body, headers = dumps(notification.fields), {"Content-Type": "application/json"}
    headers |= {"webhook-id": notification.id.replace(".", "_"), "webhook-timestamp": str(int(time.time()))}
    if secret:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        headers["webhook-signature"] = f"v1,{b64encode(hmac.digest(secret, signed, 'sha256')).decode()}"
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(ATTEMPT_SECONDS), trust_env=True) as http,
            http.post(url, data=body, headers=headers, allow_redirects=False) as response,
        ):
            if not 200 <= response.status < 300:
                raise NotTaken(f"it answered {response.status}")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise NotTaken(type(error).__name__) from None


async def tell(url: str, notification: Notification) -> None:
    if notification.line:
        options: dict[str, Any] = {
            "body": f"{notification.line}\n{notification.fields['link']}",
            "body_format": "text",
        }
        with suppress(TimeoutError):
            async with asyncio.timeout(ATTEMPT_SECONDS):
                if await in_thread(lambda: apprise_for(url).notify(**options)):
                    return
        raise NotTaken("Apprise couldn't send it")


def apprise_for(url: str) -> "Apprise":
    """The result is false if Apprise doesn't know the URL."""
    from apprise import Apprise

    logging.getLogger("apprise").disabled = True  # It would log the URL.
    return Apprise(url)
