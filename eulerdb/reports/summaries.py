"""The phrases that the terminal, the reports and the web page share."""

lazy from eulerdb.duplicates.results import Group, Groups


def format_size(byte_count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:.1f} TB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def count_removable(groups: Groups) -> tuple[int, int]:
    """Return the number of removable files, and their bytes.

    With `against`, a file can be in two groups or in both collections. It counts once.
    """
    sizes = {
        member.path or (member.collection, member.key): member.bytes
        for group in groups
        for member in group.members
        if member.removable
    }
    return len(sizes), sum(sizes.values())


def summarize_group(group: Group) -> str:
    members = format_count(len(group.members), "identical file" if group.identical else "file")
    if not group.removable_bytes:
        return f"{members}, none removable"
    return f"{members}, {format_size(group.removable_bytes)} to be freed"


def summarize_groups(groups: Groups) -> str:
    summary = "Nothing is removable." if groups.retained_pairs else "No duplicates were found."
    if groups:
        file_count, byte_count = count_removable(groups)
        summary = (
            f"{format_count(len(groups), 'group')}, {format_count(file_count, 'removable file')}, "
            f"{format_size(byte_count)} to be freed."
        )
    if groups.retained_pairs:
        summary += (
            f" In {format_count(len(groups.retained_pairs), 'pair')}, neither file is removable."
        )
    return summary
