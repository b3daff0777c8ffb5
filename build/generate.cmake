# Renders the sources at configure time, and again whenever the generator or a template changes.
find_program(CKPY_PYTHON NAMES python3 python HINTS "${CKPY_ROOT}/.venv/bin" REQUIRED
             DOC "A Python that has Jinja2")
file(GLOB_RECURSE generator_inputs "${CKPY_ROOT}/generator/*.py" "${CKPY_TEMPLATES}/*.j2")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${generator_inputs})
execute_process(
  COMMAND "${CKPY_PYTHON}" -B -m generator --target "${CKPY_TARGET}" --output "${CKPY_GENERATED}"
          --parts ${CKPY_PARTS} --instances ${CKPY_INSTANCES}
  WORKING_DIRECTORY "${CKPY_ROOT}"
  RESULT_VARIABLE generator_status
  ERROR_VARIABLE generator_error)
if(NOT generator_status EQUAL 0)
  message(FATAL_ERROR "The generator failed under ${CKPY_PYTHON}, which needs Jinja2 "
                      "(-DCKPY_PYTHON chooses another Python):\n${generator_error}")
endif()
include("${CKPY_GENERATED}/parts.cmake")
