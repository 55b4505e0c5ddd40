"""One script for each claim. `turnax reproduce NAME` calls that module's `study`."""

NAMES = (
    "algorithms",
    "horizon-cliff",
    "zero-gradient",
    "curriculum",
    "cispo",
    "dmpo",
    "passk",
    "gates",
    "hacking",
    "stages",
    "evolution",
    "gigpo",
)
