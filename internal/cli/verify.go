package cli

import (
	"errors"

	"github.com/spf13/cobra"
)

func (a *app) verifyCommand() *cobra.Command {
	return &cobra.Command{
		Use: "verify NAME", Short: "Compare a replica with its source",
		RunE: func(*cobra.Command, []string) error { return errors.New("this build cannot verify") },
	}
}
