"""What rlguard costs, each figure as a ratio to the unguarded work in the same run."""
