"""A customer's answer to a call that is theirs to confirm."""

from dataclasses import dataclass

from aw_serve.console import actions, conversations
from aw_serve.console.backend import Backend
from aw_serve.console.problems import Problem
from aw_serve.console.streams.following import Batches, Body, Follower, with_an_end
from aw_serve.console.streams.reader import id_at_park
from aw_serve.console.streams.view import RunView
from aw_serve.console.turns import check_rate, check_secrets
from aw_serve.console.users import User
from aw_serve.queries.runs import Run
from aw_serve.sessions.names import tag_of

_ANSWER_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Answer:
    """`id` is a park's id, a colon, and a call's id."""

    id: str
    approved: bool

    @property
    def park_id(self) -> str:
        return self.id.partition(":")[0]


async def run_to_confirm(
    backend: Backend,
    user: User,
    run_id: str,
    tenant: str | None,
    env: str | None,
    secrets: dict[str, str] | None,
) -> Run:
    if user.customer:
        check_secrets(secrets)
        await check_rate(backend, user.customer)
    return await conversations.readable_run(backend, user, run_id, tenant, env)


async def confirm(
    backend: Backend, user: User, session: str, answers: list[Answer], secrets: dict[str, str] | None
) -> Batches:
    """Send the answers to the last one's park, and follow its run from there. To send them again does nothing."""
    park_id = answers[-1].park_id
    run = await run_to_confirm(backend, user, park_id.rpartition("-")[0], None, None, secrets)
    if tag_of(run.id) != session:
        raise Problem(409, "That isn't waiting in this conversation.")
    answers = [answer for answer in answers if answer.park_id == park_id]
    given = {
        "park_id": park_id,
        "approve": {answer.id.partition(":")[2]: answer.approved for answer in answers},
    }
    send = actions.prepare_resume(
        backend, user, run, given | {"as_customer": True}, park_id, _ANSWER_SECONDS, secrets
    )

    async def ask() -> Body:
        async with backend.drain.limit():
            if not (response := await send()):
                raise TimeoutError
        return response.model_dump(exclude_unset=True)

    follower = Follower(backend, user, session, id_at_park(RunView.of(run), park_id))
    return with_an_end(follower.turn(lambda view: view.run_id == run.id, ask, past_parks=False))
