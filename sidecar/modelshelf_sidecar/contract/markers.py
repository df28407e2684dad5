"""The files in a model's folder that say which versions serve, and which are not finished."""

LATEST = "LATEST"
LABELS = "LABELS"  # a folder, since a file beside the versions is a part of each of them
HISTORY = f"{LABELS}/.history"  # the versions that LATEST has named, the earliest first
NO_VERSION = "none yet"  # in LATEST, where the highest version is not to serve

SUMS = "SHA256SUMS"
# What SUMS holds until a publisher has uploaded all else. Any release refuses a list without a
# checksum. One with a checksum is longer, so a listing tells the two apart.
UNFINISHED = b"# modelshelf publish has not finished this version\n"
