from recovery_evidence.recording import MemoryJournal

SUPPLIES = {"journal": lambda start: MemoryJournal()}
