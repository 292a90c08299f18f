"""Pickles of a subclass's whole `__dict__`, from version 0.4, name `MatrixDriver` here."""

from .driver import Driver

MatrixDriver = Driver
