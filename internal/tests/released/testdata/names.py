"""Print a line for each thing that a program can rely on in the package's public names. For any release."""

import inspect

import gpumem


def describe(name, value):
    print(name)
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        print(name, "requires", [p.name for p in parameters if p.default is p.empty])
        for place, p in enumerate(parameters):
            print(name, "takes", p.name, "=", repr(p.default))
            if p.kind is not p.KEYWORD_ONLY:
                print(name, "takes", p.name, "at", place)


for name in gpumem.__all__:
    value = getattr(gpumem, name)
    describe(name, value)
    if inspect.isclass(value):
        for base in value.__mro__:
            print(name, "is a", base.__name__)
        for member, attribute in inspect.getmembers(value):
            if member != "__init__" and (member[0] != "_" or (member.endswith("__") and inspect.isroutine(attribute))):
                describe(f"{name}.{member}", attribute)
