"""Build the package from settings.ini."""

from configparser import ConfigParser

from setuptools import find_packages, setup

config = ConfigParser()
config.read("settings.ini", encoding="utf-8")
settings = config.defaults()

setup(
    version=settings["version"],
    description=settings["description"],
    install_requires=settings["requirements"].strip().splitlines(),
    extras_require={name: text.strip().splitlines() for name, text in config["extras"].items() if name not in settings},
    packages=[*find_packages(include=["vicl", "vicl.*"]), "vicl.experiments"],
    package_dir={"vicl.experiments": "nbs/experiments"},
    package_data={
        "vicl": ["py.typed", "assets/*", "assets/*/*", "assets/planted/*/*"],
        "vicl.experiments": ["*.ipynb"],
    },
    include_package_data=False,
)
