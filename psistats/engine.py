"""The internal interface of a `PSICOMP`, which the models, prediction and the frameworks use."""

from typing import Any

from psistats.errors import ApproximationWarning, warn
from psistats.expectations.widths import narrowest_rule, tightened
from psistats.program.arguments import Arguments, Outputs
from psistats.program.dispatch import Options
from psistats.program.formulas import Structure
from psistats.program.program import Program, compile_program
from psistats.system.memory import Budget


class Engine:
    """Finds the program for a call under some ``options``, and warns once of each approximation."""

    def __init__(self, options: Options, warnings_given: frozenset[str] = frozenset()) -> None:
        self.options, self._warnings_given = options, warnings_given

    @property
    def budget(self) -> Budget:
        return Budget(self.options.settings.memory_limit)

    def with_options(self, **changes: Any) -> "Engine":
        return Engine(self.options._replace(**changes), self._warnings_given)

    def in_double(self) -> "Engine":
        """This engine, or its twin in double precision if it has another."""
        settings = self.options.settings
        return (
            self.with_options(settings=settings._replace(precision=None))
            if settings.precision
            else self
        )

    def program(self, arguments: Arguments, outputs: Outputs, warns: bool = True) -> Program:
        """The program for such calls, with any approximation fitted to these arguments."""
        options = self.options
        program = compile_program(Structure.of(arguments, outputs), options)
        warning = program.formulas.warning
        if program.formulas.mixture:
            kernel = arguments.kernel.with_theta(arguments.theta)
            rule = tightened(kernel, arguments.Z, options.rule)
            program = compile_program(program.structure, options._replace(rule=rule))
            warning = program.formulas.warning
        elif program.formulas.nodes:
            # The default rule's warning speaks for the smaller grids too, so a fit gets only one.
            rule = narrowest_rule(
                arguments.kernel, arguments.theta, arguments.Z, arguments.rows, options.rule
            )
            program = compile_program(program.structure, options._replace(rule=rule))
        if warning and warns and warning not in self._warnings_given:
            warn(warning, ApproximationWarning)
            self._warnings_given |= {warning}
        return program
