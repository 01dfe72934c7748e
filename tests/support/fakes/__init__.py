"""Stateful stand-ins for the programs that change a machine. Every module here is loaded.

A program is a function of the FakeMachine and the Command, registered with `@program(NAME)`; it
returns a Result, or None for a silent success. An `@image` function adds to each new machine.
"""

PROGRAMS = {}
IMAGE_PARTS = []


def program(*names):
    def register(function):
        PROGRAMS.update(dict.fromkeys(names, function))
        return function

    return register


def image(function):
    IMAGE_PARTS.append(function)
    return function
