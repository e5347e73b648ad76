"""Repeats in one process the changes that were made to objects in another.

A pickle can only make new objects. That is not enough when the other side already has the object:
a kept rank has the model, a rank has imported `config`, and the notebook has the `model` that
`--out` is to change. There, only the difference must arrive, and the object must stay the same one.

An object's *parts* are its attributes and items. A *step* names one part, and a *route* is the
steps from a variable or a module to an object. A `Graph` records the parts of many objects, and
later gives the `Change` of each. An `Edit` is a change with the routes to its object, and
`editing.apply` makes it on the object's *counterpart*, which is its copy in this process.

After `trainer.optimizer.defaults["lr"] = 0.1`, kept ranks get this edit:

    routes = [(variable "trainer", attribute "optimizer", attribute "defaults")]
    change = Change(entries={"lr": 0.1})
"""
