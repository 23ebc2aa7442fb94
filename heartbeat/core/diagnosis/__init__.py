"""Private: the verdict on a group: who is to blame, and who only waits."""
