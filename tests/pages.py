"""What tests ask of a report in the browser."""

RIGHTMOST = """Math.max(
    ...[...document.querySelectorAll("td, .badge, #controls > *")].map((it) => it.getBoundingClientRect().right)
)"""
