"""Leaves py-spy out of the requirements on Linux without glibc, such as Alpine.

py-spy has no wheel there, and building it takes Rust. An environment marker cannot tell one C library from
another. Without py-spy only stacks are missing, and asking for them says so.
"""

import platform
import sys

from hatchling.metadata.plugin.interface import MetadataHookInterface


class WithoutPySpy(MetadataHookInterface):
    def update(self, metadata):
        if sys.platform == "linux" and platform.libc_ver()[0] != "glibc":
            metadata["dependencies"] = [
                line for line in metadata["dependencies"] if not line.startswith("py-spy")
            ]
