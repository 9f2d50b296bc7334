"""The order service behind FastAPI. Set JOURNAL to a file's path or a PostgreSQL URL."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from service import CardDeclined, Order, Orders, Outcome

from recovery_evidence.recording import AttemptRefusedError, IntentMismatchError, JournalError


class Checkout(BaseModel):
    order: Order
    card: str


def create_app(provider_url: str) -> FastAPI:
    orders = Orders(httpx.Client(base_url=provider_url))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        orders.client.close()

    app = FastAPI(lifespan=lifespan)

    @app.post("/orders")
    def place(checkout: Checkout) -> Outcome:
        try:
            return orders.place(checkout.order, checkout.card)
        except CardDeclined:
            raise HTTPException(402, "The card was declined. Try another.") from None
        except IntentMismatchError:
            raise HTTPException(409, "This order was already placed with other details.") from None
        except (AttemptRefusedError, JournalError, httpx.HTTPError) as error:
            raise HTTPException(503, "Not finished yet. Send the same request again.") from error

    return app
