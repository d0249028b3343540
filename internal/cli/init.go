package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"github.com/tideline-cdc/tideline/internal/config/pipelinefile"
)

func (a *app) initCommand() *cobra.Command {
	return &cobra.Command{
		Use: "init [FILE]", Short: "Write a commented pipeline file", Args: arguments(0, 1),
		Long: "Write a commented pipeline file to FILE (default pipeline.yaml), " +
			"or to standard\noutput for -. An existing file is never replaced.",
		Example: "  tideline init orders.yaml",
		RunE: func(_ *cobra.Command, args []string) error {
			return a.writeTemplate(append(args, "pipeline.yaml")[0])
		},
	}
}

func (a *app) writeTemplate(path string) error {
	if path == "-" {
		_, err := a.stdout.WriteString(pipelinefile.Template)
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if errors.Is(err, fs.ErrExist) {
		return failf(exitBadInput, "%s already exists; give another name", path)
	} else if err != nil {
		return err
	}
	_, err = file.WriteString(pipelinefile.Template)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	return a.print(map[string]string{"file": path},
		fmt.Sprintf("Wrote %s. Try it on your own schema with `tideline run %[1]s --emulator SCHEMA.sql`,\n"+
			"or fill in its source and sink, and run `tideline check %[1]s`.", safe(path)))
}
