"""One operation as the manual describes it. It shares no code with the library."""

from dataclasses import dataclass, field

REFUSED = "refused"


@dataclass(eq=False)
class Owner:
    lease: str | None  # "over" or "long"
    intent: str | None = None
    number: int = 0
    marks: int = 0
    clean: bool = True
    read_reference: bool = False
    beyond_voiding: bool = False
    void_was_asked: bool = False
    voided: bool = False
    workers: list = field(default_factory=list)
    open_marks: list = field(default_factory=list)


class Model:
    def __init__(self):
        self.state, self.number, self.latest, self.receipt = "ready", 0, None, None
        self.marked = self.happened = self.has_own_receipt = False
        self.clean = True
        self.cause = None  # "end" or "expiry", if that of the latest attempt alone holds it
        self.is_voidable = False

    def holds(self, owner):
        return self.state == "running" and owner is self.latest

    def awaits(self, owner):
        return self.state == "quarantined" and self.cause == "expiry" and owner is self.latest

    def settle(self, marked, clean, cause=None):
        self.state = "ready" if clean and not marked else "quarantined"
        self.clean, self.cause = clean, cause
        self.is_voidable = bool(cause) and self.marked and not self.latest.beyond_voiding

    def late(self, owner, *, happened, clean):
        self.happened |= happened
        if self.state not in ("completed", "withdrawn"):
            cause = "expiry" if self.awaits(owner) and not owner.void_was_asked else None
            self.settle(True, clean and self.clean and self.state != "running", cause)

    def expire(self):
        if self.state == "running" and self.latest.lease == "over":
            self.settle(self.marked, self.latest.clean and not self.marked, "expiry")

    def has_intent(self, intent):
        return self.latest is None or self.latest.intent == intent

    def accepts(self, intent):
        return self.has_intent(intent) or self.has_intent(None)

    def start(self, owner, amendable):
        if not (amendable or self.accepts(owner.intent)):
            return REFUSED
        self.expire()
        if self.state != "ready":
            return REFUSED
        self.state, self.latest, self.marked = "running", owner, False
        self.number = owner.number = self.number + 1
        return None

    def mark(self, owner):
        owner.beyond_voiding |= not owner.read_reference
        if not self.holds(owner):
            return REFUSED
        self.marked = True
        owner.marks += 1
        return None

    def set_receipt(self, owner, text):
        owner.marks += 1
        owner.beyond_voiding = True
        is_proof = not owner.void_was_asked  # the void may have cancelled what was only accepted
        self.has_own_receipt |= owner is self.latest and is_proof
        if self.holds(owner):
            self.marked, self.happened, self.receipt = True, True, text
        elif self.state != "completed":
            may_replace = self.receipt is None or (owner is self.latest and owner.lease)
            if is_proof and may_replace and self.has_intent(owner.intent):
                self.receipt = text
            self.late(owner, happened=is_proof, clean=False)

    def leak(self, owner):
        is_news, owner.clean = owner.clean and owner.lease, False
        if is_news and not (self.holds(owner) or self.awaits(owner)):
            self.late(owner, happened=False, clean=False)

    def end(self, owner, fails):
        """REFUSED if the block ends well, but its caller is told that it failed."""
        is_overruled = owner.marks > 0 and not fails and owner.void_was_asked
        succeeded = owner.marks > 0 and not (fails or is_overruled)
        if not (self.holds(owner) or self.awaits(owner)):
            is_void = owner.voided and not owner.beyond_voiding
            if (owner.marks and not is_void) or not owner.clean:
                self.late(owner, happened=succeeded, clean=owner.clean and not succeeded)
        elif succeeded:
            self.state = "completed"
        else:
            self.settle(owner.marks > 0, owner.clean, "end")
        return REFUSED if is_overruled else None

    def begin_reconciling(self):
        """Whether there is a quarantine left to ask about."""
        self.expire()
        if self.state == "quarantined" and self.has_own_receipt:
            self.state = "completed"
        return self.state == "quarantined"

    def ask_void(self):
        self.latest.void_was_asked = True

    def take_answer(self, found, voided):
        if found:
            self.state, self.receipt = "completed", found
        elif voided:
            self.latest.voided = True
            self.settle(False, self.latest.clean)

    def recover(self, number, known, clean):
        if (self.state, self.number) != ("running", number):
            return REFUSED
        return self.settle(self.marked, clean and known)

    def resolve(self, number, committed, clean):
        if (self.state, self.number) != ("quarantined", number):
            return REFUSED
        if committed:
            self.state = "completed"
            return None
        if self.happened:
            return REFUSED
        return self.settle(False, self.clean if clean is None else clean)

    def correct_receipt(self, text):
        if self.state != "completed":
            return REFUSED
        self.receipt = text
        return None

    def withdraw(self):
        if self.state == "completed":
            return REFUSED
        self.state = "withdrawn"
        return None
