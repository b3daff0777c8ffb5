"""Programs that use only the installed public interface."""
