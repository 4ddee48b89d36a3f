"""The ament package of the nodes."""

from pathlib import Path

from setuptools import find_packages, setup

EXECUTABLES = ("asker", "camera", "doctor", "monitor", "page", "recognizer", "trainer")

setup(
    # Not "cefhri", or its metadata would shadow that of the distribution it imports.
    name="cefhri_ros",
    version="0.1.0",
    packages=find_packages(include=["cefhri_ros", "cefhri_ros.*"]),
    package_data={"cefhri_ros.transport": ["*.xml"]},
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/cefhri"]),
        ("share/cefhri", ["package.xml"]),
        ("share/cefhri/launch", [str(path) for path in Path("../../../launch").glob("*.*")]),
    ],
    entry_points={"console_scripts": [f"{name} = cefhri_ros.main:run_{name}" for name in EXECUTABLES]},
)
